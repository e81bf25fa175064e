// Shares the event loop. Work whose amount a client decides is queued here and done in short slices, between which
// sockets are read, and probes and control calls answered.
import { setImmediate } from 'node:timers/promises';

const SLICE_MS = 4;
/** Node accepts one connection in each turn of the loop, so while more are coming, slices wait for up to this long. */
const ACCEPTING_MS = 40;
const BURST = 64;
/** A worker's message takes several turns to reach its stream, so after slices this long, those turns are the streams'. */
const OVERRUN_MS = 30;
const RESTING_TURNS = 4;

/** A task returns true if it has resumed an async function, whose work must then count as its own. */
type Task = () => unknown;

class Lane {
  private tasks: Task[] = [];
  private next = 0;

  get size(): number {
    return this.tasks.length - this.next;
  }

  get empty(): boolean {
    return this.size === 0;
  }

  add(task: Task): void {
    this.tasks.push(task);
    void pump();
  }

  async runSlice(): Promise<void> {
    const deadline = performance.now() + SLICE_MS;
    while (!this.empty && performance.now() < deadline) {
      // A tick that is asked for here comes once no promise has work left.
      if ((this.tasks[this.next++] as Task)() === true) await new Promise((resolve) => process.nextTick(resolve));
    }
    if (2 * this.next < this.tasks.length) return;
    this.tasks = this.tasks.slice(this.next);
    this.next = 0;
  }
}

/** Each lane has its own slice, so that a flood of new requests does not starve running ones, or the reverse. */
const lanes = { arrivals: new Lane(), streams: new Lane(), crowd: new Lane(), bulk: new Lane() };
const order = Object.values(lanes);
let pumping = false;
let accepted = false;

async function pump(): Promise<void> {
  if (pumping) return;
  pumping = true;
  let last = performance.now();
  let resting = 0;
  while (order.some((lane) => !lane.empty)) {
    await setImmediate();
    const yields = accepted && performance.now() - last < ACCEPTING_MS;
    accepted = false;
    if (yields) continue;
    if (resting > 0) {
      resting--;
      await lanes.streams.runSlice();
    } else if (await runRound()) resting = RESTING_TURNS;
    last = performance.now();
  }
  pumping = false;
}

/** Gives each lane a slice. Returns true if that overran, and the lanes that are left then begin the next round. */
async function runRound(): Promise<boolean> {
  const start = performance.now();
  for (const lane of [...order]) {
    order.push(order.shift() as Lane);
    if (!lane.empty) await lane.runSlice();
    if (performance.now() - start > OVERRUN_MS) return true;
  }
  return false;
}

export function noteConnection(): void {
  accepted = true;
}

export const inBurst = () => lanes.arrivals.size > BURST;

/** The lane for a stream that starts now. Those that come in a burst share one, and so delay only each other. */
export const streamLane = () => (lanes.arrivals.size + lanes.crowd.size > BURST ? 'crowd' : 'streams');

/** Calls `task`, which must not throw, in a later slice. */
export function inSlice(lane: keyof typeof lanes, task: () => void): void {
  lanes[lane].add(task);
}

/** Resolves in a later slice. What follows, up to the next wait for something outside, is that slice's work. */
export function nextSlice(lane: keyof typeof lanes = 'bulk'): Promise<void> {
  return new Promise((resolve) =>
    lanes[lane].add(() => {
      resolve();
      return true;
    }),
  );
}

/** Visits items in order, and lets others in whenever it has had a slice's worth of time. */
export async function forEachInSlices<Item>(items: Iterable<Item>, visit: (item: Item) => void): Promise<void> {
  let deadline = performance.now() + SLICE_MS;
  for (const item of items) {
    if (performance.now() > deadline) {
      await nextSlice();
      deadline = performance.now() + SLICE_MS;
    }
    visit(item);
  }
}
