//! The routes that launch, list and act on containers.

use std::{sync::Arc, time::Duration};

use axum::{extract::State, response::Response};
use hyper::{StatusCode, header};
use serde::Deserialize;
use tokio::time::timeout;

use super::{
    extract::{Container, Flag, Json, Params, bad_query},
    reply,
};
use crate::{
    engine::{
        Outline,
        protocol::{Answer, Command},
    },
    service::{
        ApiError, Code, RECOVERY_TIMEOUT, Service,
        find::{Found, Ordered, Place, finished},
        launch::Mode,
        list::Filter,
        view::View,
    },
    spec::{self, Id, Signal, Span, Spec, Update},
};

type App = State<Arc<Service>>;
type Answered = Result<Response, ApiError>;

const DEFAULT_PAGE: usize = 1000;
const MAX_PAGE: usize = 10_000;
/// After this an inspection makes do with the last status that the engine sent.
const INSPECT_DEADLINE: Duration = Duration::from_secs(1);

/// How far a container must have come before a request is answered.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Until {
    Created,
    Running,
    Outcome,
    Finished,
}

impl Until {
    fn holds(self, outline: &Outline) -> bool {
        match self {
            // One that failed to start is followed on, so that the answer says why.
            Self::Running => outline.has_run(),
            Self::Created => outline.state == spec::State::Created || outline.has_run(),
            Self::Outcome => outline.outcome.is_some(),
            Self::Finished => false,
        }
    }

    /// The earliest state in which it can hold.
    fn state(self) -> spec::State {
        match self {
            Self::Created => spec::State::Created,
            Self::Running => spec::State::Running,
            Self::Outcome => spec::State::Destroying,
            Self::Finished => spec::State::Finished,
        }
    }
}

/// Answers with the status once it has come that far, or at the timeout.
async fn answer(service: &Service, mut found: Found, until: Until, most: Option<Span>) -> Answered {
    let following = service.follow(&mut found, |outline| until.holds(outline));
    match most {
        Some(most) => timeout(most.0, following).await.unwrap_or(Ok(()))?,
        None => following.await?,
    }
    Ok(status(&found.view))
}

fn status(view: &View) -> Response {
    reply::typed(reply::JSON, view.line_now())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Later {
    wait: Option<Until>,
    timeout: Option<Span>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Launch {
    wait: Option<Until>,
    timeout: Option<Span>,
    start: Option<Flag>,
}

pub async fn post(service: App, later: Params<Launch>, body: Json<Spec>) -> Answered {
    let (Params(later), Json(spec, memory)) = (later, body);
    let mode = Mode {
        starts: later.start.is_none_or(|flag| flag.0),
        awaits: later.wait.map(Until::state),
    };
    let launched = service.launch(spec, mode).await?;
    drop(memory);
    let location = format!("/v1/containers/{}", launched.found.view.outline().id);
    let mut response = match later.wait {
        Some(until) => answer(&service, launched.found, until, later.timeout).await?,
        None => status(&launched.found.view),
    };
    if launched.created {
        *response.status_mut() = StatusCode::CREATED;
        (response.headers_mut()).extend(location.parse().ok().map(|it| (header::LOCATION, it)));
    }
    Ok(response)
}

pub async fn put(
    service: App,
    id: Container,
    later: Params<Launch>,
    mut body: Json<Spec>,
) -> Answered {
    let (Container(id), spec) = (id, &mut body.0);
    if let Some(other) = spec.id.replace(id.clone()).filter(|other| *other != id) {
        let message = format!("id: the body says {other}, and the path {id}");
        return Err(Code::InvalidSpec.because(message));
    }
    post(service, later, body).await
}

pub async fn inspect(service: App, Container(id): Container) -> Answered {
    let found = service.find(&id).await?;
    let Place::Live(engine, _) = &found.place else {
        return Ok(status(&found.view));
    };
    // An engine does not report the short states before and after `running`.
    let known = found.view.outline();
    let is_steady = known.state == spec::State::Running && !known.is_blocked;
    if is_steady && engine.client().is_some() {
        return Ok(status(&found.view));
    }
    service.fleet.reach(engine).await?;
    let asked = service.order(&id, Command::Inspect { id: id.clone() });
    match timeout(INSPECT_DEADLINE, asked).await {
        Ok(ordered) => Ok(result(ordered?)),
        Err(_) => Ok(status(&service.find(&id).await?.view)),
    }
}

/// What a command's route answers.
fn result(ordered: Ordered) -> Response {
    match ordered {
        Ordered::Answered(Answer::Record(record), _) => reply::value(&record.status),
        Ordered::Answered(Answer::Stats(stats), _) => reply::value(&stats),
        Ordered::Answered(Answer::Image(image), _) => reply::value(&image),
        Ordered::Answered(Answer::Done | Answer::Path(_), Found { view, .. })
        | Ordered::TooLate(view) => status(&view),
    }
}

/// For a command that makes no sense once the container has finished.
pub async fn order_live(service: &Service, id: &Id, command: Command) -> Answered {
    match service.order(id, command).await? {
        Ordered::TooLate(_) => Err(finished(id)),
        answered => Ok(result(answered)),
    }
}

/// For a command that ends the container, and so is harmless after the end.
async fn order_end(service: &Service, id: &Id, command: Command, later: Later) -> Answered {
    match (service.order(id, command).await?, later.wait) {
        (Ordered::Answered(_, found), Some(until)) => {
            answer(service, found, until, later.timeout).await
        }
        (ordered, _) => Ok(result(ordered)),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wait {
    until: Option<Until>,
    timeout: Option<Span>,
}

pub async fn wait(service: App, Container(id): Container, Params(wait): Params<Wait>) -> Answered {
    let until = wait.until.unwrap_or(Until::Finished);
    answer(&service, service.find(&id).await?, until, wait.timeout).await
}

pub async fn start(
    service: App,
    Container(id): Container,
    Params(later): Params<Later>,
) -> Answered {
    match (
        service
            .order(&id, Command::Start { id: id.clone() })
            .await?,
        later.wait,
    ) {
        (Ordered::TooLate(_), _) => Err(finished(&id)),
        (Ordered::Answered(_, found), Some(until)) => {
            answer(&service, found, until, later.timeout).await
        }
        (answered, None) => Ok(result(answered)),
    }
}

pub async fn stats(service: App, Container(id): Container) -> Answered {
    order_live(&service, &id, Command::Stats { id: id.clone() }).await
}

pub async fn pause(service: App, Container(id): Container) -> Answered {
    order_live(&service, &id, Command::Pause { id: id.clone() }).await
}

pub async fn resume(service: App, Container(id): Container) -> Answered {
    order_live(&service, &id, Command::Resume { id: id.clone() }).await
}

pub async fn update(service: App, Container(id): Container, body: Json<Update>) -> Answered {
    body.0.validate()?;
    let command = Command::Update {
        id: id.clone(),
        update: body.0.into(),
    };
    order_live(&service, &id, command).await
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Stop {
    signal: Option<Signal>,
    grace: Option<Span>,
}

pub async fn stop(service: App, id: Container, later: Params<Later>, body: Json<Stop>) -> Answered {
    let command = Command::Stop {
        id: id.0.clone(),
        signal: body.0.signal,
        grace: body.0.grace,
    };
    order_end(&service, &id.0, command, later.0).await
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Kill {
    signal: Option<Signal>,
}

pub async fn kill(service: App, id: Container, later: Params<Later>, body: Json<Kill>) -> Answered {
    let command = Command::Kill {
        id: id.0.clone(),
        signal: body.0.signal.unwrap_or(Signal::KILL),
    };
    order_end(&service, &id.0, command, later.0).await
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Delete {
    force: Flag,
}

pub async fn delete(
    service: App,
    Container(id): Container,
    Params(delete): Params<Delete>,
) -> Result<StatusCode, ApiError> {
    remove(&service, &id, delete.force.0)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

pub async fn remove(service: &Arc<Service>, id: &Id, force: bool) -> Result<(), ApiError> {
    let deadline = tokio::time::Instant::now() + RECOVERY_TIMEOUT;
    loop {
        match service.find(id).await {
            Ok(found) if matches!(found.place, Place::Finished) => {}
            Ok(_) if force => destroy(service, id).await?,
            Ok(found) => {
                let state = found.view.outline().state;
                let message = format!("{id} is {state}; stop it first, or force the removal");
                return Err(Code::WrongState.because(message));
            }
            // A result that cannot be read can still be removed.
            Err(error) if error.code == Code::Internal => {}
            // So can an id that is taken and that no engine is going to account for.
            Err(error) if error.code == Code::Recovering && force => {
                service.fleet.recovered().await?;
            }
            Err(error) => return Err(error),
        }
        if service.remove(id).await? {
            return Ok(());
        }
        if tokio::time::Instant::now() > deadline {
            return Err(service.unsettled(id, None));
        }
    }
}

pub async fn destroy(service: &Service, id: &Id) -> Result<(), ApiError> {
    let command = Command::Stop {
        id: id.clone(),
        signal: None,
        grace: Some(Span(Duration::ZERO)),
    };
    let Ordered::Answered(_, mut found) = service.order(id, command).await? else {
        return Ok(());
    };
    service.follow(&mut found, |_| false).await?;
    match &found.view.status().blocked_on {
        Some(on) if found.view.status().state != spec::State::Finished => {
            let (step, error) = (&on.step, on.error.as_deref().unwrap_or("no error"));
            let message = format!("{id} has ended, but its cleanup is blocked on {step} ({error})");
            Err(Code::WrongState.because(message))
        }
        _ => Ok(()),
    }
}

pub async fn list(service: App, Params(pairs): Params<Vec<(String, String)>>) -> Answered {
    let mut filter = Filter {
        limit: DEFAULT_PAGE,
        ..Filter::default()
    };
    for (name, value) in &pairs {
        let invalid = |why| bad_query(format_args!("{name:.100}: {why}"));
        narrow(&mut filter, name, value).map_err(invalid)?;
    }
    Ok(reply::typed(reply::JSON, service.list(filter).await?))
}

#[derive(Debug, thiserror::Error)]
enum FilterError {
    #[error(transparent)]
    State(#[from] serde_json::Error),
    #[error(transparent)]
    After(#[from] spec::ValueError),
    #[error("it is not a number above zero")]
    Limit,
    #[error("unknown field, expected `state`, `label`, `limit` or `after`")]
    Unknown,
}

fn narrow(filter: &mut Filter, name: &str, value: &str) -> Result<(), FilterError> {
    match name {
        "state" => {
            for state in value.split(',') {
                (filter.states).push(serde_json::from_value(state.trim().into())?);
            }
        }
        "label" => filter.labels.push(match value.split_once('=') {
            Some((key, value)) => (key.into(), Some(value.into())),
            None => (value.into(), None),
        }),
        "after" => filter.after = Some(value.parse()?),
        "limit" => {
            let limit = value.parse().ok().filter(|limit| *limit > 0);
            filter.limit = MAX_PAGE.min(limit.ok_or(FilterError::Limit)?);
        }
        _ => return Err(FilterError::Unknown),
    }
    Ok(())
}
