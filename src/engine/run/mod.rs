//! Runs: containers that belong to one connection from the front, and leave nothing behind.
//!
//! The front sends an [`Expiry`] and a [`Run`], each as a line of JSON, and reads [`Notice`]s up to
//! the last part of the answer. Then it may send another. If it closes the connection first, the
//! containers are killed.

mod answer;
mod folders;
mod pipes;

use std::{cell::RefCell, collections::BTreeMap, io, rc::Rc, sync::Arc, time::Duration};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::{UnixStream, unix::ReadHalf},
    time::sleep,
};

pub(super) use self::folders::Folders;
use self::{answer::Answer, pipes::Pipes};
use super::{
    Engine, Expiry,
    commands::by_client,
    container::Container,
    protocol::{Reason, Refusal},
};
use crate::{
    launch::RunOutput,
    lifecycle::{Event, Step},
    output::Spool,
    spec::{Outcome, Run, Spec, State, Timestamp},
};

/// Of a run that gives none. With the same for all, a reused root's `/etc` needs no writing.
const HOSTNAME: &str = "sortie";
/// A run that is answered sooner says nothing of its start.
const QUIET: Duration = Duration::from_millis(10);
/// Between two looks at a start that may be waiting for something outside sortie.
const SLOW_START: Duration = Duration::from_millis(50);

/// A line of JSON from the engine.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    /// The answer to the greeting.
    Ready,
    /// Nothing has run, and nothing more follows.
    Refused(Refusal),
    /// No container keeps the engine busy with its start any more.
    Started,
    Ended(Vec<Summary>),
    /// So many bytes of the answer's JSON follow the line.
    Part {
        bytes: usize,
        is_last: bool,
    },
}

/// What the metrics are told of one container.
#[derive(Debug, Serialize, Deserialize)]
pub struct Summary {
    pub outcome: Option<Outcome>,
    pub times: BTreeMap<State, Timestamp>,
}

struct Member {
    name: String,
    container: Rc<Container>,
    gathered: Rc<RunOutput>,
}

/// The containers of a run, which are killed when it is dropped. The engine outlasts it.
struct Group<'a> {
    engine: &'a Engine,
    members: Vec<Member>,
}

impl Drop for Group<'_> {
    fn drop(&mut self) {
        for Member { container, .. } in self.members.iter().filter(|it| !it.container.is_settled())
        {
            container.send(self.engine, by_client(None, Some(Duration::ZERO)));
        }
        // Freeing a large file takes time.
        let spools = self.members.drain(..).flat_map(|member| {
            let [stdout, stderr] = &member.gathered.streams;
            let files = member.gathered.files.take().map(|(_, spool)| spool);
            [stdout, stderr]
                .map(|it| it.replace(self.engine.spool()))
                .into_iter()
                .chain(files)
        });
        let large = Vec::from_iter(spools.filter(|spool| spool.size() > 1 << 20));
        if !large.is_empty() {
            tokio::task::spawn_local(crate::spawn::off_thread(move || drop(large)));
        }
        self.engine.runs.update(|count| count - 1);
        self.engine.settling.notify_waiters();
    }
}

pub async fn serve(engine: &Engine, mut socket: UnixStream) -> io::Result<()> {
    let (reader, writer) = socket.split();
    let (mut reader, mut answer) = (BufReader::new(reader), Answer::new(engine, writer));
    answer.tell(&Notice::Ready).await?;
    loop {
        let expiry: Expiry = read_json(&mut reader).await?;
        let request = read_json(&mut reader).await?;
        // The front can see that the run was read, which stands for the claim of a launch.
        if let Err(refusal) = expiry.check() {
            answer.tell(&Notice::Refused(refusal)).await?;
            continue;
        }
        tokio::select! {
            biased;
            done = attend(engine, request, &mut answer) => done?,
            // The front says nothing more until it has the answer, so this is its end.
            _ = reader.fill_buf() => return Ok(()),
        }
    }
}

async fn read_json<T: DeserializeOwned>(reader: &mut BufReader<ReadHalf<'_>>) -> io::Result<T> {
    let mut line = Vec::new();
    reader.read_until(b'\n', &mut line).await?;
    Ok(serde_json::from_slice(&line)?)
}

async fn attend(engine: &Engine, run: Run, answer: &mut Answer<'_>) -> io::Result<()> {
    let is_lone = run.is_lone();
    let (group, pipes) = match Group::launch(engine, run) {
        Ok(launched) => launched,
        Err(refusal) => return answer.tell(&Notice::Refused(refusal)).await,
    };
    let mut ended = std::pin::pin!(group.see_through(pipes));
    let started = async {
        sleep(QUIET).await;
        let is_off = |it: &Container| it.step() >= Step::Run || it.machine().is_slow();
        for Member { container, .. } in &group.members {
            while !is_off(container) && container.step() != Step::Created {
                let _ = tokio::time::timeout(SLOW_START, container.until(is_off)).await;
            }
        }
    };
    let order = tokio::select! {
        biased;
        order = &mut ended => order,
        () = started => {
            answer.tell(&Notice::Started).await?;
            ended.await
        }
    };
    answer
        .send(&group.members, (!is_lone).then_some(&order))
        .await
}

impl Engine {
    fn spool(&self) -> Spool {
        Spool::new(self.run_folders.beside())
    }
}

impl<'a> Group<'a> {
    fn launch(engine: &'a Engine, run: Run) -> Result<(Self, Pipes), Refusal> {
        if Spool::all_on_disk() > Spool::MAX_ON_DISK.0 / 2 || engine.runs.get() >= engine.capacity {
            return Err(Reason::Ceiling.because("too many answers wait to be read; try again"));
        }
        let (pipes, ends) = Pipes::new(&run)
            .map_err(|error| Reason::Ceiling.because(format!("cannot create a pipe: {error}")))?;
        engine.runs.update(|count| count + 1);
        let mut group = Self {
            engine,
            members: Vec::new(),
        };
        // Several start together, so that none spends its time on waiting for another's image.
        let held = run.containers.len() > 1;
        for ((name, mut spec), pipes) in run.containers.into_iter().zip(ends) {
            spec.limits.output.get_or_insert(Run::MAX_OUTPUT);
            if spec.id.is_none() && spec.bundle.is_none() {
                spec.hostname.get_or_insert_with(|| HOSTNAME.into());
            }
            let gathered = Rc::new(RunOutput {
                pipes: pipes.into(),
                streams: [(); 2].map(|()| RefCell::new(engine.spool()).into()),
                files: RefCell::default(),
            });
            let container =
                engine.launch_gathered(Arc::<Spec>::new(spec), gathered.clone(), held)?;
            group.members.push(Member {
                name,
                container,
                gathered,
            });
        }
        Ok((group, pipes))
    }

    /// Returns when all are settled, with their names in the order in which they ended.
    async fn see_through(&self, pipes: Pipes) -> Vec<&str> {
        let all = || self.members.iter().map(|it| &*it.container);
        let mut order = vec![0];
        if self.members.len() > 1 {
            join_all(all().map(|it| it.until(|it| it.step() >= Step::Created))).await;
            all()
                .filter(|it| it.step() == Step::Created)
                .for_each(|it| it.send(self.engine, Event::Start));
            order = pipes.order_of_ends(&Vec::from_iter(all())).await;
        }
        for container in all() {
            container.until(Container::is_settled).await;
        }
        order
            .into_iter()
            .map(|index| &*self.members[index].name)
            .collect()
    }
}
