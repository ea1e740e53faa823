"""From a request's settings to the sampler's, and from the sampler's results to outputs. Knows no scheduler."""
