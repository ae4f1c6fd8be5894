"""Class centroids."""

from nntrainer_cli.engines.native.routines import add_routine
from nntrainer_cli.ops.knn import CentroidScores, ClassSums, UpdateCentroids

add_routine(ClassSums, "class_sums", "x[samples,width] labels sums counts[classes]")
add_routine(UpdateCentroids, "update_centroids", "sums[classes,width] counts centroids seen")
add_routine(CentroidScores, "centroid_scores", "x[samples,width] centroids seen y[_,classes]")
