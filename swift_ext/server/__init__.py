"""The OpenAI API as `deploy` speaks it: requests, replies, errors and limits. `bridge.serving.deploy` runs it."""
