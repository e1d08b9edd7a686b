//! Where a server listens, and its limits.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use coreloom_host::config::ByteSize;

/// Where a server listens, and its limits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    pub http: SocketAddr,
    pub grpc: SocketAddr,
    /// Whether clients may load and unload the config's models.
    pub model_control: bool,
    /// The most that one request may be: as sent, uncompressed, and as tensors.
    pub max_body: ByteSize,
    /// The most that all requests and unsent answers may hold together.
    pub max_buffered: ByteSize,
    /// On both addresses together.
    pub max_connections: usize,
    /// How long a client may take to send a body or read an answer, and a connection stay idle.
    pub client_timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            http: (Ipv4Addr::LOCALHOST, 8000).into(),
            grpc: (Ipv4Addr::LOCALHOST, 8001).into(),
            model_control: false,
            max_body: ByteSize(64 << 20),
            max_buffered: ByteSize(512 << 20),
            // With the spare ones, this stays under the usual limit of 1,024 open files.
            max_connections: 900,
            // Load balancers often keep idle connections for 60 seconds, and must close them first.
            client_timeout: Duration::from_secs(75),
        }
    }
}
