"""Whether heads matter: ablating them, sweeping over them, and attributing a metric or a logit to them."""
