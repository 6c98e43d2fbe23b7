// The replies of the routes under /v1/unmoor that the page reads. Times are RFC 3339.
declare namespace Api {
  interface NodeRef { ID: string; Name: string }
  interface Namespaced { Namespace: string; ID: string }

  interface Changes { Index: number; Now: string; Mode: "standalone" | "attached" | "nomad"; Outage: string | null }

  /** What a finding or a reason is about, as far as the server knows. */
  interface Links { Node?: NodeRef; Job?: Namespaced; Volume?: Namespaced; FleetDrain?: string }
  interface Advice { Fix: string | null; See: string | null }

  interface Reason extends Links, Advice {
    Kind: string;
    ID: string;
    Name: string;
    Code: string;
    Reason: string;
    Since: string;
    Next: { What: string; At: string } | null;
    Because: Reason[];
  }

  interface Finding extends Links, Advice {
    Severity: "critical" | "stuck" | "warning" | "busy";
    Code: string;
    Text: string;
    Since: string | null;
    Cause: Reason | null;
  }

  interface Status {
    Nodes: Record<string, number>;
    Jobs: number;
    Troubles: Finding[];
    MoreTroubles: number;
    Drains: NodeDrain[];
  }

  interface ListedNode extends NodeRef { State: string; Group: string }
  interface Nodes { Keys: string[]; Hooks: string[]; Windows: string[]; Nodes: ListedNode[] }

  interface NodeDrain extends NodeRef {
    Datacenter: string;
    Class: string;
    Meta: Record<string, string>;
    State: string;
    Allocs: number;
    Claims: number;
    Reason: Reason | null;
    OverriddenBudgets: string[];
    Unconfirmed: number;
    StartedAt: string | null;
    Deadline: string | null;
    FleetDrain: string | null;
  }

  interface FleetDrain {
    ID: string;
    Title: string;
    Status: "running" | "paused" | "complete" | "canceled";
    PauseReason: string | null;
    StartedAt: string;
    MaxNodes: number;
    Nodes: number;
    Waiting: number;
    Done: number;
    Out: NodeDrain[];
    OverriddenBudgets: string[];
    Hook: string | null;
    Rule: string | null;
    HoldsRule: boolean;
    Domain: string | null;
    Reason: Reason | null;
    FailedHooks: HookRun[];
  }

  interface Group { Job: Namespaced; Group: string; Count: number; Healthy: number; Floor: number }
  interface Alloc { ID: string; Name: string; Job: Namespaced; Node: NodeRef; Status: string; Since: string }
  interface Move {
    Name: string;
    Job: Namespaced;
    From: NodeRef;
    To: NodeRef | null;
    StartedAt: string;
    StoppedAt: string | null;
    RunningAt: string | null;
    Status: string;
  }
  interface Work { Groups: Group[]; Allocs: Alloc[]; MoreAllocs: number; Moves: Move[]; MoreMoves: number }

  interface VolumeEvent { Message: string; By: string; Reason: string; Timestamp: string }
  interface Explanation { ID: string; Name: string; Summary: string; Waits: Reason[]; Events?: VolumeEvent[] }

  interface HistoryEntry {
    Sequence: number;
    At: string;
    Text: string;
    By: string;
    Reason: string;
    NodeIDs: string[];
    NodeNames: string[];
    FleetDrain: string | null;
    IsNotable: boolean;
  }
  interface HookRun {
    Hook: string;
    Purpose: string;
    NodeID: string;
    NodeName: string;
    EndedAt: string;
    Failure: string | null;
    Output: string;
  }
  interface History { Entries: HistoryEntry[]; HookRuns?: HookRun[] }

  /** Its durations are text, such as "1m 30s". */
  interface Forecast {
    Nodes: string[];
    Moves: ForecastMove[];
    Waves: number;
    Takes: string | null;
    IsCutShort: boolean;
    Starts: { Node: string; Domain: string | null; At: string; Window: number | null }[];
    Windows: number;
    StepTime: string;
  }
  interface ForecastMove {
    Name: string;
    Job: string;
    Namespace: string;
    From: string;
    To: string | null;
    Outcome: "moved" | "stopped" | "killed" | "stuck";
    Wave: number | null;
    After: string;
    Reason: string | null;
    IsOutage: boolean;
  }
}
