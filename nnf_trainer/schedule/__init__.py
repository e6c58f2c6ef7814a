"""From a graph to a program: fusion, ordering and the memory plan."""
