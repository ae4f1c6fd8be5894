"""Layer nodes, rewrites, sorting, and the contexts through which a layer asks for what it needs."""
