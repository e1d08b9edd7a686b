//! `coreloom serve`: the Open Inference Protocol, over HTTP and gRPC.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coreloom::config::ByteSize;
use coreloom::{Setup, built_in_plugins};
use coreloom_server::{Event, Settings};

#[derive(clap::Args)]
pub struct Args {
    /// A RON file, or a bare .onnx path or hf:// name
    config: PathBuf,
    /// Where to listen for HTTP: HOST:PORT, or a port on loopback. Port 0 is any free one
    #[arg(long, value_name = "ADDR", value_parser = address)]
    #[arg(default_value_t = Settings::default().http)]
    http: SocketAddr,
    /// Where to listen for gRPC
    #[arg(long, value_name = "ADDR", value_parser = address)]
    #[arg(default_value_t = Settings::default().grpc)]
    grpc: SocketAddr,
    /// Let clients load and unload the config's models
    #[arg(long)]
    model_control: bool,
    /// The largest request
    #[arg(long, value_name = "SIZE", default_value_t = Settings::default().max_body)]
    max_body: ByteSize,
    /// The most that all requests and unsent answers may hold together
    #[arg(long, value_name = "SIZE", default_value_t = Settings::default().max_buffered)]
    max_buffered: ByteSize,
    /// The most open connections
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    #[arg(default_value_t = Settings::default().max_connections as u32)]
    max_connections: u32,
    /// How long a client may take to send a body or read an answer, and a connection stay idle
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    #[arg(default_value_t = Settings::default().client_timeout.as_secs() as u32)]
    client_timeout: u32,
}

fn address(text: &str) -> Result<SocketAddr> {
    if let Ok(port) = text.parse::<u16>() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    let hint = "write a port, or HOST:PORT such as 0.0.0.0:8000 for every interface";
    let found = text.to_socket_addrs().context(hint)?;
    // `localhost` may be ::1 first, and clients mostly try 127.0.0.1.
    found.min_by_key(SocketAddr::is_ipv6).context(hint)
}

pub fn run(args: Args, out: &mut dyn Write) -> Result<()> {
    let (body, buffered) = (args.max_body, args.max_buffered);
    ensure!(
        body <= buffered,
        "--max-body ({body}) is more than --max-buffered ({buffered})"
    );
    let mut settings = Settings::default();
    (settings.http, settings.grpc) = (args.http, args.grpc);
    (settings.max_body, settings.max_buffered) = (body, buffered);
    settings.model_control = args.model_control;
    settings.max_connections = args.max_connections as usize;
    settings.client_timeout = Duration::from_secs(args.client_timeout.into());

    // A server goes on when nobody reads its output any more.
    let mut tell = |event| {
        _ = match event {
            Event::Listening { http, grpc } => writeln!(out, "http {http}\ngrpc {grpc}"),
            Event::Ready => writeln!(out, "ready"),
            Event::Reloaded => writeln!(out, "reloaded"),
            Event::Stopping => writeln!(out, "stopping"),
            _ => Ok(()),
        }
    };
    let setup = Setup::new(built_in_plugins());
    Ok(coreloom_server::serve(
        &args.config,
        setup,
        settings,
        &mut tell,
    )?)
}
