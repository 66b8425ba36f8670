//! A build as a process of its own: its side of the connection, its beginning and its end.

use std::{cell::Cell, io, os::fd::AsFd, process::ExitCode, sync::Arc, time::Duration};

use tokio::{
    io::BufReader,
    sync::{Mutex, mpsc},
    time::timeout,
};

use super::{
    Answer, BuildError, Event, Message, Question, Request, StepName,
    context::Contexts,
    dockerfile::Dockerfile,
    error::{Fault, Result},
    execute, plan,
    protocol::{Orders, receive, send},
    run::Runner,
};
use crate::{
    engine::into_async,
    files::{
        self,
        error::failure,
        job::{COPIES, Job},
    },
    image::{self, ImageError, Reference, Store, Workshop},
    journal::Directory,
    ring, spawn,
    spec::Digest,
};

/// For cancelled work to remove what it had begun.
const CLEANUP: Duration = Duration::from_secs(30);

/// What all parts of one build share.
pub struct Builder {
    pub request: Request,
    pub store: Store,
    pub workshop: Arc<Workshop>,
    pub files: files::Settings,
    pub runner: Runner,
    pub caller: Caller,
}

pub struct Caller {
    messages: mpsc::Sender<Message>,
    answers: Mutex<mpsc::Receiver<Answer>>,
    steps: Cell<u32>,
}

impl Caller {
    pub async fn tell(&self, event: Event) {
        let _ = self.messages.send(Message::Event(event)).await;
    }

    /// For what may be left out while the caller is behind.
    pub fn mention(&self, event: Event) {
        let _ = self.messages.try_send(Message::Event(event));
    }

    pub async fn ask(&self, question: Question) -> Result<Answer> {
        let mut answers = self.answers.lock().await;
        let _ = self.messages.send(Message::Question(question)).await;
        match answers.recv().await {
            Some(Answer::Failed(message)) => Err(failure(message).into()),
            answer => answer.ok_or_else(|| failure("cancelled").into()),
        }
    }

    /// Tells of the beginning and the end of `work`, which gets the step's number and also says
    /// whether it has found its result in the cache.
    pub async fn step<T>(
        &self,
        name: StepName,
        work: impl AsyncFnOnce(u32) -> Result<(T, bool)>,
    ) -> Result<T> {
        let step = self.steps.get() + 1;
        self.steps.set(step);
        self.tell(Event::Started { step, name }).await;
        let done = work(step).await;
        let event = match &done {
            Ok((_, is_cached)) => Event::Finished {
                step,
                is_cached: *is_cached,
            },
            Err(fault) => Event::Failed {
                step,
                message: files::error::printable(&fault.to_string()),
            },
        };
        self.tell(event).await;
        done.map(|(value, _)| value)
    }
}

impl Builder {
    /// Runs `work` on another thread.
    pub async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Workshop, &Job) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let workshop = self.workshop.clone();
        COPIES
            .run(move |job| Ok(work(&workshop, job)), |_| {})
            .await?
    }

    async fn build(&self) -> Result<Option<Digest>> {
        let parse = |name: &String| -> Result<Reference, ImageError> {
            Ok(name.parse::<Reference>()?.as_new_name()?.clone())
        };
        let names = self
            .request
            .names
            .as_ref()
            .map(|names| names.iter().map(parse).collect());
        let names: Option<Vec<Reference>> = names
            .transpose()
            .map_err(|error: ImageError| Fault::Image(error))?;
        let (contexts, text) = Contexts::open(self).await?;
        let stages = plan::plan(self, &Dockerfile::parse(&text)?).await?;
        let content = execute::execute(self, &stages, contexts).await?;
        let Some(names) = names else {
            return Ok(None);
        };
        let publish =
            self.on_disk(move |workshop, job| Ok(workshop.publish(&content, &names, job)?));
        // Both mostly wait for the kernel.
        tokio::join!(publish, self.runner.close()).0.map(Some)
    }
}

/// The hidden command `__build`. Its stdin is the connection to its caller.
pub fn process_main() -> ExitCode {
    let _ = rustix::thread::set_name(c"sortie-build");
    let served =
        spawn::keep_a_thread().and_then(|()| ring::block_on(serve()).map_err(io::Error::other)?);
    served.map_or(ExitCode::from(125), |()| ExitCode::SUCCESS)
}

async fn serve() -> io::Result<()> {
    let socket = into_async(io::stdin().as_fd().try_clone_to_owned()?.into())?;
    let (reader, writer) = socket.into_split();
    let mut reader = BufReader::new(reader);
    let orders = receive(&mut reader).await?;
    let (messages, mut to_send) = mpsc::channel(16);
    let (answer, answers) = mpsc::channel(1);
    let sending = tokio::task::spawn_local(async move {
        let mut writer = writer;
        while let Some(message) = to_send.recv().await
            && send(&mut writer, &message).await.is_ok()
        {}
        // The caller takes the end of the connection for that of this process.
        writer.forget();
    });
    let caller = Caller {
        messages: messages.clone(),
        answers: answers.into(),
        steps: Cell::new(0),
    };
    let until_gone = async {
        while let Ok(given) = receive(&mut reader).await {
            let _ = answer.send(given).await;
        }
    };
    let finish = async |done: Result<_>| {
        drop(
            messages
                .send(Message::Done(done.map_err(BuildError::from)))
                .await,
        )
    };
    match open(orders, caller) {
        Ok(builder) => {
            tokio::select! {
                biased;
                () = until_gone => {}
                done = builder.build() => finish(done).await,
            }
            clean_up(builder).await;
        }
        Err(fault) => finish(Err(fault)).await,
    }
    drop(messages);
    let _ = timeout(CLEANUP, sending).await;
    Ok(())
}

fn open(orders: Orders, caller: Caller) -> Result<Builder> {
    let directory = Directory::open(&orders.directory)?;
    files::reserve::keep_in(orders.directory);
    let images = image::Settings {
        keeps_displaced: orders.keeps_displaced,
        ..orders.settings.image.clone()
    };
    let store = Store::new(directory.path(), images);
    Ok(Builder {
        request: orders.request,
        workshop: store.workshop()?.into(),
        store,
        files: orders.settings.files.clone(),
        runner: Runner::new(directory, orders.settings, orders.cgroups),
        caller,
    })
}

async fn clean_up(builder: Builder) {
    let _ = timeout(CLEANUP, async {
        tokio::join!(builder.runner.close(), files::idle())
    })
    .await;
    Arc::into_inner(builder.workshop)
        .into_iter()
        .for_each(Workshop::close);
}
