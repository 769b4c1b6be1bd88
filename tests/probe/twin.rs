//! A probe guest together with a model of what it must answer.

use forkling_engine::{CreateOptions, PROBE_TEMPLATE, WorkerInfo};
use forkling_guest_kernel::probe::{Model, Probe, Touch, arena_pages};
use forkling_server::{Client, Tunnel};

pub const MIB: u64 = 1 << 20;

#[derive(Clone)]
pub struct Twin {
    pub id: String,
    pub model: Model,
    /// The size of the arena.
    pub pages: u64,
}

impl Twin {
    pub fn create(client: &Client, memory: u64) -> Self {
        let mut options = CreateOptions::default();
        (options.template, options.shape.memory_bytes) = (PROBE_TEMPLATE.into(), memory);
        let mut model = Model::new();
        // The template was pinged once, to see that it had booted.
        model.ping();
        Self { id: client.create(&options).unwrap().id.to_string(), model, pages: arena_pages(memory) }
    }

    pub fn probe(&self, client: &Client) -> Probe<Tunnel> {
        Probe::new(client.console(&self.id).unwrap())
    }

    pub fn fork(&self, client: &Client, count: usize) -> Vec<Self> {
        let children = client.fork(&self.id, count).unwrap();
        children.iter().map(|child| Self { id: child.id.to_string(), ..self.clone() }).collect()
    }

    pub fn worker(&self, client: &Client) -> WorkerInfo {
        client.inspect(&self.id).unwrap().worker.unwrap()
    }

    #[track_caller]
    pub fn ping(&mut self, client: &Client) {
        assert_eq!(self.probe(client).ping().unwrap(), self.model.ping(), "the command count of {}", self.id);
    }

    pub fn fill(&mut self, client: &Client, first: u64, count: u64) {
        self.probe(client).fill(first, count).unwrap();
        self.model.fill(first, count);
    }

    pub fn write(&mut self, client: &Client, first: u64, count: u64, seed: u64) {
        self.probe(client).write(first, count, seed).unwrap();
        self.model.write(first, count, seed);
    }

    pub fn zero(&mut self, client: &Client, first: u64, count: u64) {
        self.probe(client).zero(first, count).unwrap();
        self.model.zero(first, count);
    }

    pub fn save(&mut self, client: &Client, first: u64, count: u64, on_disk: u64) {
        self.probe(client).save(first, count, on_disk).unwrap();
        self.model.save(first, count, on_disk);
    }

    pub fn load(&mut self, client: &Client, first: u64, count: u64, on_disk: u64) {
        self.probe(client).load(first, count, on_disk).unwrap();
        self.model.load(first, count, on_disk);
    }

    pub fn turn_interrupts_on(&mut self, client: &Client) {
        self.probe(client).turn_interrupts_on().unwrap();
        self.model.ping();
    }

    #[track_caller]
    pub fn touch(&mut self, client: &Client, touch: Touch) {
        assert_eq!(
            self.probe(client).touch(touch).unwrap(),
            self.model.touch(touch),
            "{touch:?} in {}",
            self.id
        );
    }

    /// Asserts that every byte of these pages is as the model says.
    #[track_caller]
    pub fn check(&mut self, client: &Client, first: u64, count: u64) {
        let sum = self.probe(client).checksum(first, count).unwrap();
        assert_eq!(sum, self.model.checksum(first, count), "{count} pages from {first} in {}", self.id);
    }
}
