-- KEYS: the state.
return refusal(KEYS[1]) or store(KEYS[1]) or 1
