"""Networks: a model of operators, the typed graph that it becomes for given inputs, and the passes over that."""
