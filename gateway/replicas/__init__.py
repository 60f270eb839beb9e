"""Several gateways as one: replicas that serve turns, and a front that passes control calls on to them."""
