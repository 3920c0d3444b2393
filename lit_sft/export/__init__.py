"""Writing tuned weights in the formats that other tools load, and checking the result."""
