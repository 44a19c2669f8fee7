//! Every sidecar's reading of the stream, and the coverage that follows from it.

pub mod follower;
pub mod stream_reader;
