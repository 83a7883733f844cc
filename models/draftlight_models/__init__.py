"""Networks and their files. Internal: nothing here is a public interface."""
