"""What the importers share.

All end in `result`, with sections and a tensor for each weight. Those of graphs get there by way of a `draft` of each
layer, which the other modules make from one sample's computation.
"""
