"""Generates the example CAD models. Modelled in millimetres, Z up; `export` converts."""
