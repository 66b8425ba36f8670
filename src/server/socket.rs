//! The one server of a directory, its sockets, and the connections on them.

use std::{
    convert::Infallible,
    fs::{self, File, Permissions, TryLockError},
    future::pending,
    io::{self, ErrorKind},
    os::{
        fd::AsRawFd,
        unix::fs::{OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use axum::Router;
use hyper::{
    server::conn::http1,
    service::{Service as _, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    net::{UnixListener, UnixSocket, UnixStream},
    sync::{Semaphore, mpsc, watch},
    time::{sleep, timeout},
};

use crate::{
    api::{Lingering, Takeover},
    journal::Directory,
    service::{Code, Config, Service},
    spec::{Failure, Stage},
};

/// In the directory.
pub const SOCKET: &str = "sortie.sock";
/// That of sortie's own API, and that of Docker's.
const SOCKETS: [&str; 2] = [SOCKET, "docker.sock"];
const LOCK: &str = "sortie.lock";
/// A front that was just killed holds its lock until the kernel has torn it down.
const LOCK_WAIT: Duration = Duration::from_secs(1);
/// The kernel cuts it to `net.core.somaxconn`.
const BACKLOG: u32 = 65_535;
/// Bounds a request's head, and what is buffered for a client that does not read.
const BUFFER_BYTES: usize = 64 << 10;
/// A connection that sends no whole request head for this long is closed.
const IDLE: Duration = Duration::from_secs(600);
/// How long answers may take to go out after a shutdown.
const FAREWELL: Duration = Duration::from_secs(1);

pub struct Socket {
    listeners: [UnixListener; 2],
    directory: PathBuf,
    /// Each connection holds a receiver.
    closing: watch::Sender<()>,
    _lock: File,
}

impl Socket {
    pub async fn bind(directory: &Directory, config: &Config) -> Result<Self, Failure> {
        let group = config.socket_group.as_deref().map(group_id).transpose()?;
        let _lock = lock(directory.path()).await?;
        let [own, docker] = SOCKETS.map(|name| {
            let what = format!("listen on {:?}", directory.path().join(name));
            listen(directory.path(), name, group).map_err(Stage::Recovering.cannot(&what))
        });
        Ok(Self {
            listeners: [own?, docker?],
            directory: directory.path().into(),
            closing: watch::Sender::new(()),
            _lock,
        })
    }

    /// Serves connections, as many at once as leave the front descriptors for its own work.
    pub async fn accept(
        &self,
        service: &Arc<Service>,
        routers: [Router; 2],
        descriptors: usize,
    ) -> Infallible {
        let room = Arc::new(Semaphore::new(descriptors - (descriptors / 8).min(1024)));
        loop {
            let place = room.clone().acquire_owned().await;
            let (accepted, router) = tokio::select! {
                accepted = self.listeners[0].accept() => (accepted, &routers[0]),
                accepted = self.listeners[1].accept() => (accepted, &routers[1]),
            };
            match accepted {
                Ok((stream, _)) => {
                    let closing = self.closing.subscribe();
                    let talk = converse(service.clone(), router.clone(), stream, closing);
                    tokio::spawn(async move { (talk.await, place).0 });
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    /// Removes the sockets. After a shutdown, those who waited for it still get their answers.
    pub async fn close(self, after_shutdown: bool) {
        for name in SOCKETS {
            let _ = fs::remove_file(self.directory.join(name));
        }
        if after_shutdown {
            self.closing.send_replace(());
            let _ = timeout(FAREWELL, self.closing.closed()).await;
        }
    }
}

async fn converse(
    service: Arc<Service>,
    router: Router,
    stream: UnixStream,
    mut closing: watch::Receiver<()>,
) {
    let routes = TowerToHyperService::new(router);
    let metrics = &service.metrics;
    // An answer that takes the connection over is not given to hyper, which would frame it.
    let (take_over, mut taken_over) = mpsc::channel(1);
    let take_over = &take_over;
    let answering = service_fn(|request: hyper::Request<_>| {
        let answer = routes.call(request.map(Lingering::new));
        async move {
            let Ok(response) = answer.await;
            if let Some(code) = response.extensions().get::<Code>() {
                metrics.count_error(*code);
            }
            if Takeover::is_asked_by(&response) {
                let _ = take_over.send(Box::new(response)).await;
                return pending().await;
            }
            Ok::<_, Infallible>(response)
        }
    });
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE)
        .max_buf_size(BUFFER_BYTES)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(stream), answering)
        .with_upgrades();
    // A connection's error is its client's to see.
    tokio::select! {
        biased;
        _ = &mut connection => return,
        Some(response) = taken_over.recv() => {
            let taken = connection.into_parts().map(|parts| (parts.io.into_inner(), parts.read_buf));
            if let Some(taken) = taken {
                Takeover::grant(*response, taken).await;
            }
            return;
        }
        _ = closing.changed() => std::pin::Pin::new(&mut connection).graceful_shutdown(),
    }
    let _ = connection.await;
}

async fn lock(directory: &Path) -> Result<File, Failure> {
    let path = directory.join(LOCK);
    let what = format!("lock {path:?}");
    let mut options = File::options();
    let options = options.write(true).create(true).truncate(false).mode(0o600);
    let file = options
        .open(&path)
        .map_err(Stage::Recovering.cannot(&what))?;
    let deadline = Instant::now() + LOCK_WAIT;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(Stage::Recovering.cannot(&what)(error)),
            Err(TryLockError::WouldBlock) if Instant::now() > deadline => {
                let message = format!(
                    "another server is running on {directory:?} (stop it, or choose another \
                     directory with --dir)"
                );
                return Err(Failure::new(Stage::Recovering, message));
            }
            Err(TryLockError::WouldBlock) => sleep(Duration::from_millis(2)).await,
        }
    }
}

fn listen(directory: &Path, name: &str, group: Option<u32>) -> io::Result<UnixListener> {
    let folder = File::open(directory)?;
    // Fits a socket address, however deep the directory is.
    let path = format!("/proc/self/fd/{}/{name}", folder.as_raw_fd());
    match fs::remove_file(&path) {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let socket = UnixSocket::new_stream()?;
    socket.bind(&path)?;
    // Nobody can connect before the listen, so the first mode does not matter.
    std::os::unix::fs::chown(&path, None, group)?;
    let mode = if group.is_some() { 0o660 } else { 0o600 };
    fs::set_permissions(&path, Permissions::from_mode(mode))?;
    socket.listen(BACKLOG)
}

fn group_id(group: &str) -> Result<u32, Failure> {
    let named = || {
        let groups = fs::read_to_string("/etc/group").ok()?;
        groups.lines().find_map(|line| {
            let mut fields = line.split(':');
            (fields.next()? == group).then(|| fields.nth(1)?.parse().ok())?
        })
    };
    group.parse().ok().or_else(named).ok_or_else(|| {
        let message = format!("socket group {group:?} is not in /etc/group: give its number");
        Failure::new(Stage::Validating, message)
    })
}
