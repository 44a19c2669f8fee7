//! Every sidecar's reading of the stream.

pub mod follower;
pub mod read_back;
pub mod stream_reader;
