"""The controller: it feeds the scheduling core and carries out its actions. It runs without Ray."""
