"""The decoder. Internal: nothing here is a public interface."""
