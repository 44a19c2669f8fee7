//! Every sidecar's reading of the stream.

pub mod follower;
pub mod stream_reader;
