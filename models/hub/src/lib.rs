//! Hugging Face Hub downloads for Ingot.
