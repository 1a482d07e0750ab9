"""Values, dialects, repair, policy and the JSON codec. Nothing here does I/O."""
