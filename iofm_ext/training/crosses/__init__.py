"""A linear model on crosses of fields, which remembers what sums over pairs cannot express.

A cross is a set of fields, and a cell is one combination of their ids: five columns may together
name a person that no column names. The loss is convex, and solving it exactly weighs a cell of two
rows rightly, where Adam gives it as long a step as any other.
"""
