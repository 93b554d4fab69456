"""Cogswell and Batra's system: CPMC, O2P, DivMBest, and the network that ranks their proposals."""
