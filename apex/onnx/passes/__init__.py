"""Graph to graph, a file each. Unless it says otherwise, a pass changes its model in place."""
