"""Any ranker, distilled into one small form."""
