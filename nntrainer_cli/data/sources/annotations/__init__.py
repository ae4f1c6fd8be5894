"""Images with boxes: the formats YOLO, COCO and Pascal VOC, and their directory layouts."""
