//! From a request's version, method and path to what answers it.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use hyper::{Method, StatusCode, header::HeaderValue};
use percent_encoding::percent_decode_str;

use super::{
    Error, Result, build,
    buildkit::{self, Sessions},
    containers as one, exec,
    http::Call,
    images, networks, system, volumes,
};

use crate::service::Service;

/// The minor numbers of the versions that are spoken.
pub const OLDEST: u8 = 24;
pub const NEWEST: u8 = 47;
const HEADERS: [(&str, &str); 4] = [
    ("api-version", "1.47"),
    ("ostype", "linux"),
    ("docker-experimental", "false"),
    ("server", concat!("sortie/", env!("CARGO_PKG_VERSION"))),
];

pub async fn serve(
    State((service, sessions)): State<(Arc<Service>, Sessions)>,
    request: Request,
) -> Response {
    let changes_nothing = request.method().is_safe();
    // It is as large as the largest route, and would be copied at each step into a task.
    let answer = Box::pin(answer(service, sessions, request));
    let answer = match changes_nothing {
        true => answer.await,
        // A change is carried through also if its client goes away.
        false => tokio::spawn(answer)
            .await
            .unwrap_or_else(|error| Err(Error::internal(error))),
    };
    let mut response = answer.into_response();
    for (name, value) in HEADERS {
        response
            .headers_mut()
            .insert(name, HeaderValue::from_static(value));
    }
    response
}

fn split_version(path: &str) -> Result<(u8, &str)> {
    let split = path
        .strip_prefix("/v")
        .and_then(|rest| rest.split_once('/'));
    let Some((text, rest)) =
        split.filter(|(text, _)| text.starts_with(|c: char| c.is_ascii_digit()))
    else {
        return Ok((NEWEST, path.trim_start_matches('/')));
    };
    let numbers = text
        .split_once('.')
        .and_then(|(major, minor)| major.parse::<u8>().ok().zip(minor.parse().ok()));
    match numbers {
        Some((1, minor @ OLDEST..=NEWEST)) => Ok((minor, rest)),
        // A client asks this to learn which versions there are.
        _ if rest == "version" || rest == "_ping" => Ok((NEWEST, rest)),
        Some(old) if old < (1, OLDEST) => Err(Error::invalid(format_args!(
            "client version {text} is too old. Minimum supported API version is 1.{OLDEST}, please upgrade your client to a newer version"
        ))),
        _ => Err(Error::invalid(format_args!(
            "client version {text} is too new. Maximum supported API version is 1.{NEWEST}"
        ))),
    }
}

async fn answer(service: Arc<Service>, sessions: Sessions, request: Request) -> Result {
    let (method, path) = (
        request.method().clone(),
        percent_decode_str(request.uri().path())
            .decode_utf8_lossy()
            .into_owned(),
    );
    let (version, path) = split_version(&path)?;
    service.workloads.until_recovered().await;
    let call = Call::new(service, version, request);
    let parts: Vec<_> = path.split('/').filter(|part| !part.is_empty()).collect();
    match (method.as_str(), &parts[..]) {
        ("GET" | "HEAD", ["_ping"]) => Ok(system::ping()),
        ("GET", ["version"]) => Ok(system::version()),
        ("GET", ["info"]) => system::info(call).await,
        ("GET", ["events"]) => super::events::follow(call),
        ("GET", ["system", "df"]) => system::disk_usage(call).await,
        ("GET", ["containers", "json"]) => one::list(call).await,
        ("POST", ["containers", "create"]) => one::create(call).await,
        ("POST", ["containers", "prune"]) => one::prune(call).await,
        ("POST", ["commit"]) => one::commit(call).await,
        (_, ["containers", name, rest @ ..]) => on_container(call, &method, name, rest).await,
        ("POST", ["exec", id, "start"]) => exec::start(call, id).await,
        ("POST", ["exec", id, "resize"]) => exec::resize(call, id),
        ("GET", ["exec", id, "json"]) => exec::inspect(call, id).await,
        (_, ["images", rest @ ..]) => on_images(call, &method, rest).await,
        ("GET", ["volumes"]) => volumes::list(call).await,
        ("POST", ["volumes", "create"]) => volumes::create(call).await,
        ("POST", ["volumes", "prune"]) => volumes::prune(call).await,
        ("GET", ["volumes", name]) => volumes::inspect(call, name).await,
        ("DELETE", ["volumes", name]) => volumes::remove(call, name).await,
        ("GET", ["networks"]) => networks::list(call).await,
        ("POST", ["networks", "create"]) => networks::create(call).await,
        ("POST", ["networks", "prune"]) => networks::prune(call).await,
        ("GET", ["networks", name]) => networks::inspect(call, name).await,
        ("DELETE", ["networks", name]) => networks::remove(call, name).await,
        ("POST", ["networks", name, "connect"]) => networks::connect(call, name).await,
        ("POST", ["networks", name, "disconnect"]) => networks::disconnect(call, name).await,
        ("POST", ["build"]) => build::build(call).await,
        ("POST", ["build", "prune"]) => build::prune(call).await,
        ("POST", ["session"]) => buildkit::open_session(call, sessions),
        ("POST", ["grpc"]) => buildkit::serve(call, sessions),
        // Clients that tidy up take this answer for success.
        ("POST", ["swarm", "leave"]) => Err(Error::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "This node is not part of a swarm",
        )),
        (
            _,
            [
                "swarm" | "nodes" | "services" | "tasks" | "secrets" | "configs",
                ..,
            ],
        ) => Err(Error::unimplemented(
            "Swarm",
            "use a scheduler such as Nomad, with a sortie on each host",
        )),
        (_, ["plugins", ..]) => Err(Error::unimplemented(
            "plugins",
            "bind what the host has mounted, or use a CNI network through sortie's own API",
        )),
        ("POST", ["auth"]) => images::log_in(call).await,
        ("GET", ["distribution", name @ .., "json"]) => {
            images::in_registry(call, &name.join("/")).await
        }
        _ => Err(no_route()),
    }
}

fn no_route() -> Error {
    Error::new(StatusCode::NOT_FOUND, "page not found")
}

async fn on_container(call: Call, method: &Method, name: &str, rest: &[&str]) -> Result {
    let container = call.container(name).await?;
    match (method.as_str(), rest) {
        ("DELETE", []) => one::remove(call, container).await,
        ("DELETE", [alias]) if call.flag("link") => one::unlink(container, alias).await,
        ("GET", ["json"]) => one::inspect(call, container).await,
        ("GET", ["logs"]) => one::logs(call, container).await,
        ("GET", ["stats"]) => one::stats(call, container).await,
        ("GET", ["top"]) => one::top(call, container).await,
        ("GET", ["changes"]) => one::changes(call, container).await,
        ("GET", ["export"]) => one::export(call, container).await,
        ("GET" | "HEAD", ["archive"]) => {
            one::get_archive(call, container, method == Method::GET).await
        }
        ("PUT", ["archive"]) => one::put_archive(call, container).await,
        ("POST", ["start"]) => one::start(call, container).await,
        ("POST", ["stop"]) => one::stop(call, container).await,
        ("POST", ["restart"]) => one::restart(call, container).await,
        ("POST", ["kill"]) => one::kill(call, container).await,
        ("POST", ["pause"]) => one::pause(call, container, true).await,
        ("POST", ["unpause"]) => one::pause(call, container, false).await,
        ("POST", ["rename"]) => one::rename(call, container).await,
        ("POST", ["resize"]) => one::resize(call, container).await,
        ("POST", ["update"]) => one::update(call, container).await,
        ("POST", ["wait"]) => one::wait(call, container),
        ("POST", ["attach"]) | ("GET", ["attach", "ws"]) => one::attach(call, container).await,
        ("POST", ["exec"]) => exec::create(call, container).await,
        (_, ["checkpoints", ..]) => Err(Error::unimplemented(
            "checkpoints",
            "commit keeps a container's files",
        )),
        _ => Err(no_route()),
    }
}

/// The name of an image may have slashes.
async fn on_images(call: Call, method: &Method, rest: &[&str]) -> Result {
    match (method.as_str(), rest) {
        ("GET", ["json"]) => images::list(call).await,
        ("POST", ["create"]) => images::create(call).await,
        ("POST", ["load"]) => images::load(call).await,
        ("POST", ["prune"]) => images::prune(call).await,
        ("GET", ["get"]) => images::save(&call.service, call.all("names")).await,
        ("GET", ["search"]) => images::search(call).await,
        ("GET", [name @ .., "json"]) => images::inspect(call, &name.join("/")).await,
        ("GET", [name @ .., "get"]) => images::save(&call.service, vec![&name.join("/")]).await,
        ("GET", [name @ .., "history"]) => images::history(call, &name.join("/")).await,
        ("POST", [name @ .., "tag"]) => images::tag(call, &name.join("/")).await,
        ("POST", [name @ .., "push"]) => images::push(call, &name.join("/")).await,
        ("DELETE", name @ [_, ..]) => images::remove(call, &name.join("/")).await,
        _ => Err(no_route()),
    }
}
