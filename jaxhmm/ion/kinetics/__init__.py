"""From visits to rate constants. `fitting.py` joins the parts, and `missed.py` has the mathematics."""
