def estimate_memory(*a): return {"x":0}
