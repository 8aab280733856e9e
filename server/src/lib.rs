//! Ingot's text handling and OpenAI-compatible HTTP server.
