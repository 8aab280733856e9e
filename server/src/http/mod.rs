//! The HTTP server: its socket, its connections and its shutdown.

mod routes;
mod upload;

use std::convert::Infallible;
use std::net::{SocketAddr, ToSocketAddrs};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use axum::Router;
use clap::Args;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::Service;
use crate::limits::CLIENT_TIMEOUT;

/// Benchmarks open a thousand connections at once.
const BACKLOG: i32 = 4096;
const LOG_PERIOD: Duration = Duration::from_secs(10);
/// How long the last replies get to reach their clients once the engine has stopped.
const FAREWELL: Duration = Duration::from_secs(2);
/// How long the port stays open after the engine fails, so that probes are told of it.
const LAST_PROBES: Duration = Duration::from_secs(5);

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Server")]
pub struct HttpOptions {
    /// The address to listen on. A container needs 0.0.0.0
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,

    /// 0 takes any free port
    #[arg(long, default_value_t = 8000)]
    pub port: u16,

    /// Require one of these bearer tokens on every route but /health, /ping, /version and /metrics
    #[arg(long, value_name = "KEY", num_args = 1.., env = "VLLM_API_KEY", hide_env_values = true)]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub api_key: Vec<String>,

    /// Serve /tokenizer_info, which shows the chat template
    #[arg(long)]
    pub enable_tokenizer_info_endpoint: bool,

    /// Send a comment on a stream that has been silent this long; 0 never does
    #[arg(long, value_name = "SECONDS", default_value_t = 0)]
    pub sse_keep_alive_interval: u64,

    /// How long unfinished requests get after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    pub shutdown_timeout: u64,

    /// Do not log throughput and cache use
    #[arg(long)]
    pub disable_log_stats: bool,
}

/// A port that is reserved but refuses connections, until [`Server::run`].
pub struct Server {
    socket: Socket,
    options: HttpOptions,
}

impl Server {
    /// Comes before loading the model, so that a port in use is reported at once.
    pub fn bind(options: HttpOptions) -> Result<Self> {
        let bind = || -> Result<Socket> {
            let address =
                (options.host.as_str(), options.port).to_socket_addrs()?.next().context("no such host")?;
            reserve(address, CLIENT_TIMEOUT)
        };
        let socket = bind().with_context(|| format!("cannot listen on {}:{}", options.host, options.port))?;
        if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
            tracing::warn!("cannot raise the limit on open files: {error}");
        }
        Ok(Self { socket, options })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        self.socket.local_addr()?.as_socket().context("the socket has no address")
    }

    /// Serves until `shutdown` and then drains, or until the engine fails, which is an error.
    pub async fn run(self, service: Arc<Service>, shutdown: impl Future<Output = ()>) -> Result<()> {
        let address = self.address()?;
        self.socket.listen(BACKLOG).with_context(|| format!("cannot listen on {address}"))?;
        let listener = TcpListener::from_std(self.socket.into())?;
        let router = routes::router(service.clone(), &self.options);
        tracing::info!("listening on http://{address}");

        // Each connection holds a receiver, so the sender also knows when the last has closed.
        let (closing, _) = watch::channel(());
        let mut failure = tokio::select! {
            never = accept(&listener, &router, &closing) => match never {},
            () = service.metrics.log_every(LOG_PERIOD), if !self.options.disable_log_stats => None,
            reason = service.engine.supervise() => Some(reason),
            () = shutdown => None,
        };
        if let Some(reason) = failure {
            tracing::error!("{reason}");
            timeout(LAST_PROBES, accept(&listener, &router, &closing)).await.ok();
        }
        drop(listener);
        closing.send_replace(());
        if failure.is_none() {
            tracing::info!("shutting down");
            timeout(Duration::from_secs(self.options.shutdown_timeout), closing.closed()).await.ok();
            failure = service.engine.stop_reason();
            service.engine.stop("the server is shutting down");
        }
        timeout(FAREWELL, closing.closed()).await.ok();
        match failure {
            Some(reason) => bail!("{reason}"),
            None => Ok(()),
        }
    }
}

/// On Linux, the socket's connections end once their peer has taken nothing for `patience`.
fn reserve(address: SocketAddr, patience: Duration) -> Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(patience)).ok();
    socket.bind(&address.into())?;
    Ok(socket)
}

async fn accept(listener: &TcpListener, router: &Router, closing: &watch::Sender<()>) -> Infallible {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(converse(stream, router.clone(), closing.subscribe()))),
            Err(error) => {
                // Most likely out of file descriptors, which only time cures.
                tracing::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

/// A connection's errors are its client's concern, so they end it quietly.
async fn converse(stream: TcpStream, router: Router, mut closing: watch::Receiver<()>) {
    stream.set_nodelay(true).ok();
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(CLIENT_TIMEOUT)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router))
    );
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        _ = closing.changed() => connection.as_mut().graceful_shutdown(),
    }
    connection.await.ok();
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::io::ErrorKind;

    use tokio::io::{copy, repeat};

    use super::*;

    #[tokio::test]
    async fn a_peer_that_stops_reading_is_cut_off() {
        let socket = reserve(([127, 0, 0, 1], 0).into(), Duration::from_millis(100)).unwrap();
        socket.listen(1).unwrap();
        let listener = TcpListener::from_std(socket.into()).unwrap();
        let _deaf = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (mut stream, _) = listener.accept().await.unwrap();
        let outcome = timeout(CLIENT_TIMEOUT, copy(&mut repeat(0), &mut stream)).await;
        assert_eq!(outcome.unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
    }
}
