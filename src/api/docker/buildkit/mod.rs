//! BuildKit's protocol, as far as buildx's default driver uses it for a Dockerfile.
//!
//! On `/grpc` the client calls sortie. It announces a solve, asks the gateway for the Dockerfile's
//! result within that, and returns the result. On `/session` sortie calls the client, for files,
//! secrets and logins.

mod files;
mod options;
mod session;
mod solve;

use std::{convert::Infallible, sync::Arc, time::Duration};

use bollard_buildkit_proto::{
    google::protobuf,
    moby::buildkit::v1::{self as control, apicaps::ApiCap, frontend as gateway, types},
    pb,
};
use futures_util::{Stream, StreamExt, stream};
use hyper::{body::Incoming, server::conn::http2};
use hyper_util::rt::TokioExecutor;
use prost::Message;
use tonic::{Request, Response, Status, server::Grpc};
use tonic_prost::ProstCodec;

pub use self::session::{Sessions, open_session};
use self::solve::Solves;
use super::{Error, http, http::Call};
use crate::{
    image::CacheEntry,
    service::Service,
    spec::{Platform, Timestamp},
};

type Result<T> = std::result::Result<T, Status>;
type Reply = hyper::Response<tonic::body::Body>;

/// The version whose protocol is spoken. Clients choose their requests by it.
const VERSION: &str = "v0.16.0";
const GATEWAY_CAPABILITIES: [&str; 6] = [
    "solve.base",
    "return",
    "returnmap",
    "proto.refarray",
    "gateway.solve.evaluate",
    "gateway.evaluate",
];

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        Self::unknown(error.message)
    }
}

fn unsupported(what: impl std::fmt::Display) -> Status {
    // Buildx hides the message of the code `unimplemented`.
    Status::unknown(format!("sortie does not build {what}"))
}

fn timestamp(time: Timestamp) -> Option<protobuf::Timestamp> {
    let since_1970 = http::unix(time);
    Some(protobuf::Timestamp {
        seconds: since_1970.as_secs() as i64,
        nanos: since_1970.subsec_nanos() as i32,
    })
}

pub fn serve(call: Call, sessions: Sessions) -> super::Result {
    let solves = Arc::new(Solves::new(call.service.clone(), sessions));
    call.upgrade_to_http2(async move |connection| {
        let answer = hyper::service::service_fn(move |request| {
            let solves = solves.clone();
            async move { Ok::<_, Infallible>(route(&solves, request).await) }
        });
        let _ = http2::Builder::new(TokioExecutor::new())
            .serve_connection(connection, answer)
            .await;
    })
}

async fn route(solves: &Solves, call: hyper::Request<Incoming>) -> Reply {
    let service = &*solves.service;
    let solve = call
        .headers()
        .get("buildkit-controlapi-buildid")
        .and_then(|it| it.to_str().ok());
    let (solve, path) = (
        &solve.unwrap_or_default().to_owned(),
        call.uri().path().to_owned(),
    );
    match path.strip_prefix("/moby.buildkit.v1.").unwrap_or_default() {
        "Control/Info" => {
            let info = control::InfoResponse {
                buildkit_version: Some(version()),
            };
            unary(call, |_: control::InfoRequest| async { Ok(info) }).await
        }
        "Control/ListWorkers" => {
            let list = |_: control::ListWorkersRequest| async {
                Ok(control::ListWorkersResponse {
                    record: vec![worker()],
                })
            };
            unary(call, list).await
        }
        "Control/Session" => session::tunnel_session(call, solves.sessions.clone()).await,
        "Control/Solve" => unary(call, |request| solves.announce(request)).await,
        "Control/Status" => {
            streaming(call, |it: control::StatusRequest| async move {
                solves.status(&it.r#ref)
            })
            .await
        }
        "Control/DiskUsage" => unary(call, |request| disk_usage(service, request)).await,
        "Control/Prune" => streaming(call, |request| prune(service, request)).await,
        "frontend.LLBBridge/Ping" => {
            unary(call, |_: gateway::PingRequest| async { Ok(pong()) }).await
        }
        "frontend.LLBBridge/Solve" => unary(call, |request| solves.build(solve, request)).await,
        "frontend.LLBBridge/Evaluate" => {
            unary(call, |_: gateway::EvaluateRequest| async {
                Ok(gateway::EvaluateResponse {})
            })
            .await
        }
        "frontend.LLBBridge/Return" => {
            unary(call, |request| async { solves.finish(solve, request) }).await
        }
        _ => Status::unimplemented(format!("sortie does not implement {path:.200}")).into_http(),
    }
}

/// What tonic takes for a handler that is called once.
fn once<In, Out, F: Future<Output = Result<Out>> + Send>(
    answer: impl FnOnce(In) -> F + Send,
) -> impl tower::Service<Request<In>, Response = Response<Out>, Error = Status, Future: Send> + Send
{
    let mut answer = Some(answer);
    tower::service_fn(move |request: Request<In>| {
        let answering = answer.take().map(|answer| answer(request.into_inner()));
        async {
            answering
                .ok_or(Status::internal("called twice"))?
                .await
                .map(Response::new)
        }
    })
}

async fn unary<In, Out, F>(
    call: hyper::Request<Incoming>,
    answer: impl FnOnce(In) -> F + Send,
) -> Reply
where
    In: Message + Default + 'static,
    Out: Message + 'static,
    F: Future<Output = Result<Out>> + Send,
{
    Grpc::new(ProstCodec::default())
        .unary(once(answer), call)
        .await
}

async fn streaming<In, Out, S, F>(
    call: hyper::Request<Incoming>,
    answer: impl FnOnce(In) -> F + Send,
) -> Reply
where
    In: Message + Default + 'static,
    Out: Message + 'static,
    S: Stream<Item = Result<Out>> + Send + 'static,
    F: Future<Output = Result<S>> + Send,
{
    Grpc::new(ProstCodec::default())
        .server_streaming(once(answer), call)
        .await
}

fn version() -> types::BuildkitVersion {
    types::BuildkitVersion {
        package: "sortie".into(),
        version: VERSION.into(),
        ..Default::default()
    }
}

fn worker() -> types::WorkerRecord {
    // Buildx passes this on in place of `host-gateway`, and needs it to be an address.
    let labels = [(
        "org.mobyproject.buildkit.worker.moby.host-gateway-ip".into(),
        options::GATEWAY.into(),
    )];
    let platform = pb::Platform {
        os: "linux".into(),
        architecture: Platform::HOST.architecture.into(),
        ..Default::default()
    };
    types::WorkerRecord {
        id: "sortie".into(),
        labels: labels.into(),
        platforms: vec![platform],
        buildkit_version: Some(version()),
        ..Default::default()
    }
}

fn pong() -> gateway::PongResponse {
    let capability = |id: &str| ApiCap {
        id: id.into(),
        enabled: true,
        ..Default::default()
    };
    gateway::PongResponse {
        frontend_api_caps: GATEWAY_CAPABILITIES.map(capability).into(),
        llb_caps: Vec::new(),
        workers: vec![worker()],
    }
}

fn usage_record(entry: CacheEntry) -> control::UsageRecord {
    control::UsageRecord {
        record_type: entry.kind().into(),
        id: entry.key,
        size: entry.size_bytes as i64,
        created_at: timestamp(entry.last_used),
        last_used_at: timestamp(entry.last_used),
        ..Default::default()
    }
}

async fn disk_usage(
    service: &Service,
    _: control::DiskUsageRequest,
) -> Result<control::DiskUsageResponse> {
    let entries = service.images.build_cache().await.map_err(Error::from)?;
    Ok(control::DiskUsageResponse {
        record: entries.into_iter().map(usage_record).collect(),
    })
}

async fn prune(
    service: &Service,
    request: control::PruneRequest,
) -> Result<stream::BoxStream<'static, Result<control::UsageRecord>>> {
    if request.filter.iter().any(|filter| !filter.is_empty()) {
        return Err(Error::unsupported("a filter other than until").into());
    }
    let until =
        Timestamp::now().earlier_by(Duration::from_nanos(request.keep_duration.max(0) as u64));
    let (dropped, _) = service
        .images
        .prune_build_cache(until)
        .await
        .map_err(Error::from)?;
    Ok(stream::iter(dropped)
        .map(|entry| Ok(usage_record(entry)))
        .boxed())
}
