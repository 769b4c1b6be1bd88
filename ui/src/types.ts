// The parts of the HTTP API's answers that the page uses.

export type Labels = Record<string, string>;

export interface Shape {
  cpus: number;
  memory_bytes: number;
}

/** What a sandbox and a checkpoint both have. */
export interface State {
  id: string;
  name: string | null;
  template: string;
  shape: Shape;
  settings: { metadata: Labels; score?: number; output?: string; traffic: { private: boolean } };
}

export interface Sandbox extends State {
  state: "running" | "paused" | "exited" | "interrupted";
  reason: string | null;
  created_at: string;
}

export interface Stats {
  id: string;
  name: string | null;
  state: Sandbox["state"];
  cpu_seconds: number;
  resident_bytes: number;
  private_bytes: number;
  own_stored_bytes: number;
}

export interface TreeNode {
  id: string;
  kind: "sandbox" | "checkpoint";
  name: string | null;
  state: string;
  origin: string | null;
  labels: Labels;
  score: number | null;
}

export interface Event {
  sequence: number;
  time: string;
  kind: string;
  subject: string;
  name?: string;
  actor?: string;
  reason?: string;
}

export interface Diff {
  files: { path: string; change: "added" | "changed" | "removed"; folder: boolean; patch: string | null }[];
  started: { pid: number; command: string }[];
  ended: { pid: number; command: string }[];
}

export interface Template {
  name: string;
  build: string;
  tags: { name: string }[];
  shape: Shape;
  built_at: string;
}

export interface Build {
  id: string;
  template: string;
  state: string;
  started_at: string;
}

export interface Latency {
  phase: string;
  samples: number;
  p50_ms: number;
  p99_ms: number;
}

export interface Caller {
  name: string;
  project: string;
  role: string;
}

export interface Status {
  host: string;
  domain: string;
  version: string;
}
