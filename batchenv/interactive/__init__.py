"""Windows: playing an env by keyboard, and watching an agent."""
