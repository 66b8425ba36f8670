//! The solves of one connection, each of which is several calls that may come in any order.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bollard_buildkit_proto::moby::buildkit::v1::{
    SolveRequest, SolveResponse, StatusResponse, Vertex, VertexLog, VertexStatus,
    frontend as gateway,
};
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::{
    sync::{SetOnce, mpsc},
    time::timeout,
};
use tonic::Status;

use super::{Result, Sessions, options::Options, timestamp, unsupported};
use crate::{
    api::docker::{Error, build::announce_image},
    build::{Answer, Event, Message, Question, Source},
    service::{Service, Shared},
    spec::{Digest, Timestamp},
};

/// On one connection, finished ones included.
const MAX_SOLVES: usize = 4096;
/// For the calls of one solve to find each other.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub struct Solves {
    pub service: Arc<Service>,
    pub sessions: Sessions,
    all: Shared<HashMap<String, Arc<Solve>>>,
}

struct Solve {
    request: SetOnce<SolveRequest>,
    /// It goes when the solve ends, which ends the stream of its status.
    reports: Shared<Option<mpsc::Sender<StatusResponse>>>,
    unread: Shared<Option<mpsc::Receiver<StatusResponse>>>,
    image: Shared<Option<(Digest, Vec<String>)>>,
    returned: SetOnce<Result<()>>,
}

/// Ends a solve's status, also if its client has cancelled it.
struct Reporting<'a>(&'a Solve);

impl Drop for Reporting<'_> {
    fn drop(&mut self) {
        self.0.reports.lock().take();
    }
}

impl Solves {
    pub fn new(service: Arc<Service>, sessions: Sessions) -> Self {
        Self {
            service,
            sessions,
            all: Shared::default(),
        }
    }

    fn get(&self, name: &str) -> Result<Arc<Solve>> {
        let mut all = self.all.lock();
        if all.len() == MAX_SOLVES {
            all.retain(|_, solve| solve.reports.lock().is_some());
        }
        if all.len() == MAX_SOLVES && !all.contains_key(name) {
            return Err(Status::resource_exhausted(format!(
                "a connection has at most {MAX_SOLVES} builds at once"
            )));
        }
        let new = || {
            let (reports, unread) = mpsc::channel(64);
            Arc::new(Solve {
                request: SetOnce::new(),
                reports: Shared::new(Some(reports)),
                unread: Shared::new(Some(unread)),
                image: Shared::default(),
                returned: SetOnce::new(),
            })
        };
        Ok(all.entry(name.into()).or_insert_with(new).clone())
    }

    /// It lasts until the client has returned a result, unless it names the frontend itself.
    pub async fn announce(&self, request: SolveRequest) -> Result<SolveResponse> {
        let solve = self.get(&request.r#ref)?;
        let _reporting = Reporting(&solve);
        if request
            .definition
            .as_ref()
            .is_some_and(|it| !it.def.is_empty())
        {
            return Err(unsupported("raw LLB, but only a Dockerfile"));
        }
        let _ = solve.request.set(request.clone());
        match &*request.frontend {
            "" => solve.returned.wait().await.clone()?,
            frontend => {
                self.run(
                    &solve,
                    &request,
                    frontend,
                    Options(request.frontend_attrs.clone()),
                )
                .await?
            }
        }
        let mut exporter_response = HashMap::new();
        if let Some((id, names)) = solve.image.lock().take() {
            let digests = ["containerimage.digest", "containerimage.config.digest"];
            exporter_response.extend(digests.map(|key| (key.into(), id.to_string())));
            exporter_response
                .extend((!names.is_empty()).then(|| ("image.name".into(), names.join(","))));
        }
        Ok(SolveResponse { exporter_response })
    }

    pub fn status(&self, name: &str) -> Result<BoxStream<'static, Result<StatusResponse>>> {
        let unread = self.get(name)?.unread.lock().take();
        let mut unread =
            unread.ok_or_else(|| Status::already_exists("that status is being read"))?;
        Ok(stream::poll_fn(move |context| unread.poll_recv(context))
            .map(Ok)
            .boxed())
    }

    pub async fn build(
        &self,
        name: &str,
        request: gateway::SolveRequest,
    ) -> Result<gateway::SolveResponse> {
        let solve = self.get(name)?;
        if request.definition.is_some() {
            return Err(unsupported("raw LLB, but only a Dockerfile"));
        }
        if let Some(input) = request.frontend_inputs.keys().next() {
            return Err(unsupported(format_args!(
                "with raw LLB for {input:?}, as for a Git repository or another target"
            )));
        }
        let announced = timeout(PATIENCE, solve.request.wait()).await;
        let announced = announced.map_err(|_| Status::not_found(format!("no such job {name}")))?;
        self.run(
            &solve,
            announced,
            &request.frontend,
            Options(request.frontend_opt),
        )
        .await?;
        let image = gateway::result::Result::Ref(gateway::Ref {
            id: "image".into(),
            def: None,
        });
        let result = gateway::Result {
            result: Some(image),
            ..Default::default()
        };
        Ok(gateway::SolveResponse {
            result: Some(result),
            ..Default::default()
        })
    }

    pub fn finish(
        &self,
        name: &str,
        request: gateway::ReturnRequest,
    ) -> Result<gateway::ReturnResponse> {
        let failure = request
            .error
            .map(|error| Status::new(error.code.into(), error.message));
        let _ = self.get(name)?.returned.set(failure.map_or(Ok(()), Err));
        Ok(gateway::ReturnResponse {})
    }

    async fn run(
        &self,
        solve: &Solve,
        announced: &SolveRequest,
        frontend: &str,
        options: Options,
    ) -> Result<()> {
        options.check(frontend)?;
        let service = &self.service;
        let session = self.sessions.find(&announced.session).await?;
        let upload = match options
            .get("context")
            .and_then(|url| url.strip_prefix("http://buildkit-session"))
        {
            Some(path) => Some(
                service
                    .images
                    .receive(session.upload(path).await?)
                    .await
                    .map_err(Error::from)?,
            ),
            None => None,
        };
        let context = upload
            .as_ref()
            .map(|it| Source::Archive(it.archive.clone()));
        let request = options.request(announced, context, service).await?;
        let names = request.names.clone().unwrap_or_default();
        let mut build = service.build(request).await.map_err(Error::from)?;
        let mut vertices = Vertices {
            solve: &announced.r#ref,
            running: HashMap::new(),
        };
        loop {
            match build.next().await {
                Message::Event(event) => solve.report(vertices.status_of(event)).await,
                Message::Question(question) => {
                    let answer = match question {
                        Question::Secret { id } => session.secret(id).await,
                        Question::Login { registry } => session.login(registry).await,
                        Question::Files(wanted) => {
                            // The targets of a bake share the session that has their directory.
                            let holder = options.get(&format!("local-sessionid:{}", wanted.source));
                            let holder = self
                                .sessions
                                .find(holder.unwrap_or(&announced.session))
                                .await?;
                            holder
                                .files(wanted, service.images.store().settings().size_bound())
                                .await
                        }
                    };
                    build
                        .answer(
                            &answer
                                .unwrap_or_else(|status| Answer::Failed(status.message().into())),
                        )
                        .await
                }
                Message::Done(Err(error)) => return Err(Status::unknown(error.message)),
                Message::Done(Ok(None)) => return Ok(()),
                Message::Done(Ok(Some(id))) => {
                    announce_image(service, id, &names);
                    solve.report(vertices.export(id, &names)).await;
                    *solve.image.lock() = Some((id, names));
                    return Ok(());
                }
            }
        }
    }
}

impl Solve {
    async fn report(&self, status: StatusResponse) {
        let reports = self.reports.lock().clone();
        if let Some(reports) = reports {
            let _ = reports.send(status).await;
        }
    }
}

/// The steps of a build, as BuildKit's status has them.
struct Vertices<'a> {
    solve: &'a str,
    running: HashMap<u32, Vertex>,
}

impl Vertices<'_> {
    fn digest(&self, step: u32) -> String {
        Digest::of(format!("{} {step}", self.solve)).into()
    }

    fn status_of(&mut self, event: Event) -> StatusResponse {
        let now = timestamp(Timestamp::now());
        let mut status = StatusResponse::default();
        match event {
            Event::Started { step, name } => {
                let vertex = Vertex {
                    digest: self.digest(step),
                    name: name.to_string(),
                    started: now,
                    ..Vertex::default()
                };
                status
                    .vertexes
                    .push(self.running.entry(step).or_insert(vertex).clone());
            }
            Event::Output { step, text } => status.logs.push(VertexLog {
                vertex: self.digest(step),
                timestamp: now,
                stream: 1,
                msg: text.into(),
            }),
            Event::Finished { step, is_cached } => {
                (status.vertexes).extend(self.running.remove(&step).map(|it| Vertex {
                    completed: now,
                    cached: is_cached,
                    ..it
                }))
            }
            Event::Failed { step, message } => {
                (status.vertexes).extend(self.running.remove(&step).map(|it| Vertex {
                    completed: now,
                    error: message,
                    ..it
                }))
            }
        }
        status
    }

    /// Tools read the image's id from these words.
    fn export(&self, id: Digest, names: &[String]) -> StatusResponse {
        let (now, digest) = (timestamp(Timestamp::now()), self.digest(0));
        let texts = [format!("writing image {id}")]
            .into_iter()
            .chain(names.iter().map(|name| format!("naming to {name}")));
        let statuses = texts.map(|id| VertexStatus {
            id,
            vertex: digest.clone(),
            timestamp: now,
            started: now,
            completed: now,
            ..Default::default()
        });
        let statuses = statuses.collect();
        let vertex = Vertex {
            digest,
            name: "exporting to image".into(),
            started: now,
            completed: now,
            ..Vertex::default()
        };
        StatusResponse {
            vertexes: vec![vertex],
            statuses,
            ..Default::default()
        }
    }
}
