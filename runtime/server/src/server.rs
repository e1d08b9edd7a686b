//! A server's life: listening, loading, signals, and the end.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use coreloom_abi::CpuSet;
use coreloom_host::{Config, Setup};
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::{self, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, oneshot, watch};

use crate::Settings;
use crate::catalog::{Catalog, Order, Orders, Steward};
use crate::connection::{Door, LISTEN_QUEUE};
use crate::routes::Routes;
use crate::service::Service;

/// A few threads move more bytes than many cores can compute on.
const MOST_IO_THREADS: usize = 8;
/// Without `host_cpus`, each thread that wakes interrupts a worker, and they wake each other.
const CPUS_PER_IO_THREAD: usize = 4;
const MOST_WAITING_ORDERS: usize = 64;
/// The host also places again unasked: for new limits, and for placers that rebalance.
const FOLLOW_EVERY: Duration = Duration::from_secs(1);
const CLOSING_PATIENCE: Duration = Duration::from_secs(3);

/// What a server tells whoever started it.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// It is live, and its models are loading.
    Listening {
        http: SocketAddr,
        grpc: SocketAddr,
    },
    Ready,
    Reloaded,
    /// It accepts no more, and finishes what it has.
    Stopping,
}

/// Serves the config in `file` until SIGTERM or SIGINT, and reads it again on SIGHUP. The calling
/// thread becomes one of the server's, and keeps to their CPUs.
pub fn serve(
    file: &Path,
    setup: Setup,
    settings: Settings,
    tell: &mut dyn FnMut(Event),
) -> io::Result<()> {
    let config = Config::from_file(file).map_err(io::Error::other)?;
    let catalog = Arc::new(Catalog::new(&config));
    let runtime = runtime(&config, &catalog)?;
    let served = runtime.block_on(async {
        let signals = Signals::new()?;
        let listeners = [listen(settings.http)?, listen(settings.grpc)?];
        let (http, grpc) = (listeners[0].local_addr()?, listeners[1].local_addr()?);
        let (orders, started, thread) = start_steward(catalog.clone(), file, config, setup)?;
        let service = Arc::new(Service::new(settings, catalog.clone(), orders.clone()));
        let stop = open(&service, listeners);
        tell(Event::Listening { http, grpc });
        let mut life = Life {
            service,
            orders,
            signals,
            tell,
        };
        life.run(started).await?;
        life.end(stop).await.map(|()| thread)
    });
    catalog.home.leave();
    drop(runtime);
    close(catalog, served?)
}

/// Closes the host in order, unless that is held up by a load or a stuck device.
fn close(catalog: Arc<Catalog>, steward: JoinHandle<()>) -> io::Result<()> {
    if catalog.host.get().is_none() {
        return Ok(());
    }
    let (closed, is_closed) = std::sync::mpsc::channel();
    thread::Builder::new().spawn(move || {
        _ = steward.join();
        drop(catalog);
        _ = closed.send(());
    })?;
    if is_closed.recv_timeout(CLOSING_PATIENCE).is_err() {
        tracing::warn!("every request is answered, but a load or a device has not ended");
    }
    Ok(())
}

fn runtime(config: &Config, catalog: &Arc<Catalog>) -> io::Result<Runtime> {
    let all = thread::available_parallelism().map_or(1, usize::from);
    let count = |cpus: &Option<CpuSet>| cpus.as_ref().map(|cpus| cpus.len().clamp(1, all));
    let (own, shared) = (count(&config.host_cpus), count(&config.cpus).unwrap_or(all));
    let io_threads = own.unwrap_or(shared.div_ceil(CPUS_PER_IO_THREAD));
    let (starting, stopping) = (catalog.clone(), catalog.clone());
    let mut builder = match io_threads {
        // The calling thread will do, and a scheduler that steals no work is cheaper to wake.
        1 => runtime::Builder::new_current_thread(),
        _ => runtime::Builder::new_multi_thread(),
    };
    builder
        .thread_name("coreloom-serve")
        .worker_threads(io_threads.min(MOST_IO_THREADS))
        .max_blocking_threads(own.unwrap_or(shared))
        .on_thread_start(move || starting.home.join())
        .on_thread_stop(move || stopping.home.leave())
        .enable_all()
        .build()
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let listen = || {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(LISTEN_QUEUE)
    };
    listen().map_err(|error| io::Error::other(format!("cannot listen on {address}: {error}")))
}

/// Starts to accept connections. Each listener takes both protocols.
fn open(service: &Arc<Service>, listeners: [TcpListener; 2]) -> watch::Sender<bool> {
    let (stop, stopped) = watch::channel(false);
    let door = Door {
        routes: Routes::new(service),
        service: service.clone(),
        stop: stopped,
    };
    for listener in listeners {
        tokio::spawn(door.clone().accept_until_stopped(listener));
    }
    stop
}

type Started = oneshot::Receiver<coreloom_host::Result<()>>;

fn start_steward(
    catalog: Arc<Catalog>,
    file: &Path,
    config: Config,
    setup: Setup,
) -> io::Result<(Orders, Started, JoinHandle<()>)> {
    let (orders, mut inbox): (Orders, _) = mpsc::channel(MOST_WAITING_ORDERS);
    let ((start, started), file) = (oneshot::channel(), file.to_owned());
    let main = move || {
        let mut steward = match Steward::start(catalog.clone(), file, config, setup) {
            Ok(steward) => steward,
            Err(error) => return drop(start.send(Err(error))),
        };
        catalog.home.join();
        _ = start.send(Ok(()));
        while let Some((order, answer)) = inbox.blocking_recv() {
            _ = answer.send(steward.obey(&order));
        }
        catalog.home.leave();
    };
    let builder = thread::Builder::new().name("coreloom-models".to_owned());
    Ok((orders, started, builder.spawn(main)?))
}

struct Signals {
    hang_up: Signal,
    ends: [Signal; 2],
}

impl Signals {
    fn new() -> io::Result<Self> {
        let [terminate, interrupt] = [SignalKind::terminate(), SignalKind::interrupt()].map(signal);
        Ok(Self {
            hang_up: signal(SignalKind::hangup())?,
            ends: [terminate?, interrupt?],
        })
    }
}

async fn either([first, second]: &mut [Signal; 2]) {
    tokio::select! {
        _ = first.recv() => {}
        _ = second.recv() => {}
    }
}

struct Life<'a> {
    service: Arc<Service>,
    orders: Orders,
    signals: Signals,
    tell: &'a mut dyn FnMut(Event),
}

impl Life<'_> {
    /// Returns when it is told to end.
    async fn run(&mut self, started: Started) -> io::Result<()> {
        tokio::select! {
            started = started => started.map_err(io::Error::other)?.map_err(io::Error::other)?,
            () = either(&mut self.signals.ends) => return Ok(()),
        }
        let catalog = &self.service.catalog;
        // No sooner: the host takes the main thread's mask for its ceiling.
        catalog.home.join();
        (self.tell)(Event::Ready);

        let follow = async {
            loop {
                tokio::time::sleep(FOLLOW_EVERY).await;
                catalog.follow_plan();
            }
        };
        let reload = async {
            while self.signals.hang_up.recv().await.is_some() {
                match carry_out(&self.orders, Order::Reload).await {
                    Ok(()) => (self.tell)(Event::Reloaded),
                    Err(why) => tracing::error!("the old config goes on serving: {why}"),
                }
            }
        };
        tokio::select! {
            () = follow => {}
            () = reload => {}
            () = either(&mut self.signals.ends) => {}
        }
        Ok(())
    }

    async fn end(mut self, stop: watch::Sender<bool>) -> io::Result<()> {
        self.service.is_stopping.store(true, Relaxed);
        stop.send_replace(true);
        (self.tell)(Event::Stopping);
        tokio::select! {
            () = stop.closed() => Ok(()),
            () = either(&mut self.signals.ends) => {
                Err(io::Error::other("a second signal ended the requests that were left"))
            }
        }
    }
}

async fn carry_out(orders: &Orders, order: Order) -> Result<(), String> {
    let (answer, answered) = oneshot::channel();
    _ = orders.send((order, answer)).await;
    let answer = answered.await.map_err(|error| error.to_string())?;
    answer.map_err(|fault| fault.message)
}
