"""Twins: fast copies of Gymnasium envs that give the real envs' own results, to the bit."""
