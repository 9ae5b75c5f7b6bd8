"""What the funnel runs on: loaded model versions, item state and arm assignment."""
