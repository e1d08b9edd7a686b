//! What `coreloom serve` adds to a request, and how it bears ten times its capacity.
//!
//! The client is a process on the CPUs that the server leaves. Where the server has them all, what
//! the client spends counts against it.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Args, Row};
use crate::engines::child::{self, Child};
use crate::engines::{Effort, Engine, Engines, MODEL, Setup};
use crate::process;
use crate::rounds::{alternate, margin, median, quantile};

const PROTOCOLS: [&str; 2] = ["HTTP", "gRPC"];
/// Short turns, because the difference is much smaller than the machine's drift.
const LATENCY_TURN_SECONDS: f64 = 0.1;
const LATENCY_TURNS_A_ROUND: usize = 6;
const TURN_SECONDS: f64 = 1.5;
const CAPACITY_SECONDS: f64 = 0.5;
const OVERLOAD: f64 = 10.0;
const QUEUE: usize = 32;
/// Beyond those whose requests fill the queue.
const SPARE_CONNECTIONS: usize = 16;
/// Well above the time that a refusal takes under overload.
const REFUSAL_SECONDS: f64 = 0.04;
/// The share of the machine that the urgent model's requests take.
const URGENT_SHARE: f64 = 0.2;

pub fn run(args: &Args, engines: &Engines) -> Result<()> {
    let command = process::release_command()?;
    // With the command's features, so that their common dependencies are built once.
    let packages = ["--package", "coreloom", "--package", "xtask-client"];
    let client =
        process::build(&[&["--release", "--bin", "xtask-client"], &packages[..]].concat())?;
    let all = child::allowed_cpus()?;
    for cpus in args.machines(true)? {
        let others = Vec::from_iter(all.iter().copied().filter(|cpu| !cpus.contains(cpu)));
        let (clients, place) = match others.is_empty() {
            true => (&all, "on the same"),
            false => (&others, "on the others"),
        };
        let cores = cpus.len();
        let mut bench = Bench {
            client: Child::start("the client", Command::new(&client), clients)?,
            rounds: args.rounds.into(),
            engines,
            command: &command,
            cpus,
        };
        println!("\nServing with binary tensors on {cores} cores, the client {place}: p50 in ms");
        println!(
            "{:16}in process      HTTP         added      gRPC         added",
            ""
        );
        for row in args.rows(&["minilm:16", "minilm:128"])? {
            bench.added_latency(&row)?;
        }
        println!("The aim: under 0.5 ms added.");
        bench.overload(&Row::parse("minilm:128")?, &Row::parse("minilm:16")?)?;
    }
    Ok(())
}

struct Bench<'a> {
    engines: &'a Engines,
    command: &'a Path,
    client: Child,
    cpus: Vec<usize>,
    rounds: usize,
}

/// A model, with its inputs as a file and as a target of the client under each protocol.
struct Job {
    name: &'static str,
    file: std::path::PathBuf,
    targets: [Value; 2],
}

/// What one protocol did in one turn of each kind.
struct Round {
    /// The server's, and the library's with no client to share its CPUs, just before and after
    /// the flood.
    capacity: f64,
    in_process: f64,
    /// Answered or refused.
    ended: f64,
    goodput: f64,
    /// The share of capacity that is left when refused clients ask again at once.
    insisted: f64,
    resident_mib: f64,
    urgent_alone: Vec<f64>,
    urgent_beside: Vec<f64>,
}

impl Bench<'_> {
    /// The same config in a library's process and in a server.
    fn start(&self, models: &str) -> Result<(Engine, Server)> {
        let (config, file) = (
            format!("Host(models: {{{models}}})"),
            self.engines.tensors.file("ron"),
        );
        std::fs::write(&file, &config)?;
        let engine = (self.engines).open(&Setup::from_config("coreloom", &config), &self.cpus)?;
        let server = child::with_mask(&self.cpus, || Server::start(self.command, &file))?;
        Ok((engine, server))
    }

    fn job(&self, name: &'static str, row: &Row, server: &Server) -> Result<Job> {
        let file = self.engines.tensors.inputs(&row.path, row.shape(1))?.file;
        let inputs = self.engines.tensors.for_sending(&file)?;
        let target = |protocol: usize| {
            let address = &server.addresses[protocol];
            json!({"is_grpc": protocol == 1, "address": address, "model": name, "inputs": inputs})
        };
        let targets = [0, 1].map(target);
        Ok(Job {
            name,
            file,
            targets,
        })
    }

    fn added_latency(&mut self, row: &Row) -> Result<()> {
        let mut medians = [(); 3].map(|()| Vec::new());
        // Where its pages happen to lie makes a process faster or slower for life.
        for _ in 0..self.rounds {
            let turns = self.latency_turns(row)?;
            (medians.iter_mut().zip(turns)).for_each(|(all, turns)| all.extend(turns));
        }
        let [served @ .., own] = &medians;
        print!("{:16}{:10.3}", row.label(), median(own));
        for served in served {
            let added = Vec::from_iter(served.iter().zip(own).map(|(served, own)| served - own));
            print!("{:10.3}{:>14}", median(served), estimate(&added));
        }
        println!();
        Ok(())
    }

    /// The p50 of each turn, under each protocol and then in process.
    fn latency_turns(&mut self, row: &Row) -> Result<Vec<Vec<f64>>> {
        let (mut engine, server) = self.start(&format!("{MODEL:?}: (path: {:?})", row.path))?;
        let (job, seconds) = (self.job(MODEL, row, &server)?, LATENCY_TURN_SECONDS);
        alternate(3, LATENCY_TURNS_A_ROUND, |index, _| {
            let times: Vec<f64> = match job.targets.get(index) {
                Some(target) => {
                    let order = json!({"time": {"target": target, "seconds": seconds}});
                    self.client.ask_for("ms", &order)?
                }
                None => in_process(&mut engine, &job, seconds)?,
            };
            Ok(median(&times))
        })
    }

    fn overload(&mut self, flooded: &Row, urgent: &Row) -> Result<()> {
        let labels = (flooded.label(), urgent.label());
        let (mut engine, server) = self.start(&format!(
            r#""flooded": (path: {:?}, queue: (max: {QUEUE})), "urgent": (path: {:?}, priority: High)"#,
            flooded.path, urgent.path
        ))?;
        let flooded = self.job("flooded", flooded, &server)?;
        let urgent = self.job("urgent", urgent, &server)?;
        let urgent_rate = URGENT_SHARE * rate_in_process(&mut engine, &urgent)?;
        let rounds = alternate(2, self.rounds, |protocol, round| {
            let target = &flooded.targets[protocol];
            let own_before = rate_in_process(&mut engine, &flooded)?;
            let before = self.capacity(target)?;
            let mut random = fastrand::Rng::with_seed(round as u64);
            let [flood, trickle] = [(&flooded, OVERLOAD * before), (&urgent, urgent_rate)]
                .map(|(job, rate)| Stream::new(&job.targets[protocol], rate, &mut random));
            let ends = self.send(&[&flood])?.remove(0);
            let between = self.capacity(target)?;
            let own_after = rate_in_process(&mut engine, &flooded)?;
            let insisted = self.insist(target, QUEUE + SPARE_CONNECTIONS, TURN_SECONDS)?;
            let after = self.capacity(target)?;
            let urgent_alone = trickle.latencies(&self.send(&[&trickle])?[0])?;
            let urgent_beside = trickle.latencies(&self.send(&[&trickle, &flood])?[0])?;
            let in_time = ends.iter().filter(|(second, _)| *second <= TURN_SECONDS);
            let answered = in_time.clone().filter(|(_, is_answered)| *is_answered);
            Ok(Round {
                capacity: (before + between) / 2.0,
                in_process: (own_before + own_after) / 2.0,
                ended: in_time.count() as f64 / TURN_SECONDS,
                goodput: answered.count() as f64 / TURN_SECONDS,
                insisted: insisted / ((between + after) / 2.0),
                resident_mib: child::resident_mib(server.process.id())?,
                urgent_alone,
                urgent_beside,
            })
        })?;
        println!(
            "\n{} offered {OVERLOAD} times its capacity, with a queue of {QUEUE}; {} is High",
            labels.0, labels.1
        );
        print_overload(&rounds);
        Ok(())
    }

    /// Answers a second while the queue is never empty and never full.
    fn capacity(&mut self, target: &Value) -> Result<f64> {
        self.insist(target, QUEUE / 8, CAPACITY_SECONDS)
    }

    /// Answers a second, to clients that never pause.
    fn insist(&mut self, target: &Value, connections: usize, seconds: f64) -> Result<f64> {
        let order = json!({"target": target, "connections": connections, "seconds": seconds});
        self.client.ask_for("per_second", &json!({"insist": order}))
    }

    fn send(&mut self, streams: &[&Stream]) -> Result<Vec<Vec<(f64, bool)>>> {
        self.client.ask_for("answers", &json!({"traffic": streams}))
    }
}

fn in_process(engine: &mut Engine, job: &Job, seconds: f64) -> Result<Vec<f64>> {
    let (untimed, least) = (3, 1);
    let effort = Effort {
        untimed,
        least,
        seconds,
    };
    Ok(engine.time(job.name, &job.file, effort)?.concat())
}

/// Requests a second, back to back through the library.
fn rate_in_process(engine: &mut Engine, job: &Job) -> Result<f64> {
    let times = in_process(engine, job, CAPACITY_SECONDS)?;
    Ok(1e3 * times.len() as f64 / times.iter().sum::<f64>())
}

fn estimate(values: &[f64]) -> String {
    format!("{:.2} ± {:.2}", median(values), margin(values))
}

fn print_overload(rounds: &[Vec<Round>]) {
    println!("{:44}{:>14}{:>14}   aim", "", PROTOCOLS[0], PROTOCOLS[1]);
    let line = |name: &str, aim: &str, figure: &dyn Fn(usize) -> f64| {
        println!("{name:44}{:14.2}{:14.2}   {aim}", figure(0), figure(1));
    };
    let each = |at: usize, field: fn(&Round) -> f64| Vec::from_iter(rounds[at].iter().map(field));
    line("capacity, a second", "", &|at| {
        median(&each(at, |it| it.capacity))
    });
    line("answered or refused, a second", "", &|at| {
        median(&each(at, |it| it.ended))
    });
    let share = |name: &str, aim: &str, field: fn(&Round) -> f64| {
        let [http, grpc] = [0, 1].map(|at| estimate(&each(at, field)));
        println!("{name:44}{http:>14}{grpc:>14}   {aim}");
    };
    share("goodput over capacity", "at least 0.9", |it| {
        it.goodput / it.capacity
    });
    share("and over the rate in process", "", |it| {
        it.goodput / it.in_process
    });
    share("over capacity, if clients retry at once", "", |it| {
        it.insisted
    });
    line("resident MiB after the first round", "", &|at| {
        rounds[at][0].resident_mib
    });
    line("the most after any round", "the same", &|at| {
        quantile(&each(at, |it| it.resident_mib), 1.0)
    });
    for (name, share) in [("p50", 0.5), ("p99", 0.99)] {
        let pooled = |at: usize, field: fn(&Round) -> &Vec<f64>| {
            let times = rounds[at].iter().flat_map(field).copied();
            quantile(&Vec::from_iter(times), share)
        };
        let alone = format!("the High model's {name} alone, ms");
        line(&alone, "", &|at| pooled(at, |it| &it.urgent_alone));
        line("and beside the flood", "the same", &|at| {
            pooled(at, |it| &it.urgent_beside)
        });
    }
}

/// One turn's Poisson arrivals.
#[derive(serde::Serialize)]
struct Stream<'a> {
    target: &'a Value,
    /// More than can wait, so that the client never holds a request back.
    connections: usize,
    due: Vec<f64>,
}

impl<'a> Stream<'a> {
    fn new(target: &'a Value, rate: f64, random: &mut fastrand::Rng) -> Self {
        let next = |last: &f64| Some(last - (1.0 - random.f64()).ln() / rate);
        let due = std::iter::successors(Some(0.0), next).take_while(|&due| due < TURN_SECONDS);
        Self {
            target,
            connections: QUEUE + SPARE_CONNECTIONS + (rate * REFUSAL_SECONDS) as usize,
            due: due.collect(),
        }
    }

    /// In milliseconds, from when each request was due.
    fn latencies(&self, ends: &[(f64, bool)]) -> Result<Vec<f64>> {
        let latency = |(due, &(end, is_answered)): (&f64, &(f64, bool))| {
            is_answered.then_some(1e3 * (end - due))
        };
        let latencies: Option<Vec<f64>> = self.due.iter().zip(ends).map(latency).collect();
        latencies.context("a request to the High model was refused")
    }
}

struct Server {
    process: std::process::Child,
    addresses: Vec<String>,
}

impl Server {
    fn start(command: &Path, config: &Path) -> Result<Self> {
        let mut command = Command::new(command);
        command
            .arg("serve")
            .arg(config)
            .args(["--http", "0", "--grpc", "0"]);
        let mut process = command.stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(process.stdout.take().expect("it is piped"));
        let addresses = Vec::new();
        let mut server = Self { process, addresses };
        for line in output.lines() {
            match line?.split_once(' ') {
                Some((_, address)) => server.addresses.push(address.to_owned()),
                None => return Ok(server),
            }
        }
        anyhow::bail!("the server ended before it was ready")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
