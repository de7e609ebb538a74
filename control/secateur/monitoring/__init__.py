"""From labelled rows to live figures: sums, drift, comparisons, health and Prometheus metrics."""
