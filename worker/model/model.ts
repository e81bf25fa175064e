// The model on its device: weights, decoder and sampler, from start-up through updates and sleep.

import type { Program } from '../architectures/program.js';
import type { BlockCopy, Device } from '../devices/device.js';
import { hostDevice } from '../devices/devices.js';
import type { Runtime } from '../ground/onnx/runtime.js';
import { Decoder } from './decoder/decoder.js';
import { invokedAt } from './decoder/feeds.js';
import type { Routes } from './decoder/kept-routes.js';
import type { CacheSize } from './decoder/state-tensors.js';
import { type ModelSizes, runLargestSteps } from './largest-steps.js';
import { buildProgram, type ModelSpec } from './model-spec.js';
import { scoreProbe } from './probe.js';
import { maxScoredRows, type Outcome, Runner, type Task } from './runner.js';
import { Sampler } from './sampler/sampler.js';
import { trialRun } from './trial-run.js';
import { AdapterSlots } from './weights/adapter-slots.js';
import { CoarseWeights } from './weights/coarse-weights.js';
import { FrozenWeights } from './weights/frozen-weights.js';
import { layoutOf, type WeightLayout, type WeightSet } from './weights/packing.js';
import { PlacedWeights } from './weights/placed-weights.js';

/** Weights or an adapter that do not serve yet. `frozen` names the adapter's merged weights. */
interface Guest {
  weights?: WeightSet;
  adapter?: { lowRank: WeightSet; frozen?: string; invocation?: number[] };
}

/** It starts asleep, and needs weights before it wakes. All the device's memory is its own. */
export class Model {
  readonly layout: WeightLayout;
  readonly adapters: AdapterSlots;
  readonly frozen: FrozenWeights;
  readonly program: Program;
  /** The size of one set of weights. */
  weightBytes = 0;
  private readonly weights: PlacedWeights;
  /** The parameters that adapters have in place of the serving ones. Spans name them as they do frozen weights. */
  private readonly merged: FrozenWeights;
  private readonly samplerDevice: Device;
  private coarse?: CoarseWeights;
  private decoder?: Decoder;
  private sampler?: Sampler;
  private runner?: Runner;

  constructor(
    private readonly runtime: Runtime,
    private readonly device: Device,
    private readonly spec: ModelSpec,
    private readonly sizes: ModelSizes,
  ) {
    this.program = buildProgram(spec);
    this.layout = layoutOf(this.program);
    this.adapters = new AdapterSlots(device, this.program.graph);
    this.weights = new PlacedWeights(device);
    this.frozen = new FrozenWeights(device);
    this.merged = new FrozenWeights(device);
    this.samplerDevice = device.samplesOnHost ? hostDevice() : device;
  }

  /** Takes over these weights. The cache stays as it is. After an error the model must not run again. */
  setWeights(packed: WeightSet): void {
    this.weightBytes = packed.memory.bytes;
    this.weights.replace(packed);
    this.coarse?.outdate();
    if (!this.decoder) return;
    this.decoder.setWeights(this.weights.place());
    this.weights.fill();
  }

  /** The serving weights in new host memory. */
  copyWeights(): WeightSet {
    return this.weights.copy();
  }

  /** Takes over these weights, to run beside the serving ones. After `OutOfMemory` it is as it was. */
  addFrozen(digest: string, packed: WeightSet): void {
    this.frozen.add(digest, packed, Boolean(this.runner));
    this.placeFrozen();
  }

  /** Sets the names by which spans choose frozen weights. Of those that have none, it frees the ones that `mayGo`. */
  changeFrozen(names: Map<string, string>, mayGo: (digest: string) => boolean): void {
    this.frozen.names = names;
    this.frozen.remove((digest) => mayGo(digest) && ![...names.values()].includes(digest));
    this.placeFrozen();
  }

  /** As `addFrozen`, for some of the parameters. */
  addMerged(name: string, packed: WeightSet): void {
    this.merged.add(name, packed, Boolean(this.runner));
    this.merged.names.set(name, name);
    this.placeFrozen();
  }

  removeMerged(name: string): void {
    this.merged.names.delete(name);
    this.merged.remove((each) => each === name);
    this.placeFrozen();
  }

  /** Throws a `Refusal` if these weights fail a trial run. A GPU has no room for a second set, and so makes none. */
  tryWeights(weights: WeightSet): void {
    if (!this.device.upload) this.runAside(weights, 1, (runner) => trialRun(runner, 0, this.spec.config.vocabSize));
  }

  /**
   * Scores tokens under weights or an adapter that do not serve yet, and leaves the model as it was, awake or asleep.
   * A GPU has no room for a second set, so its serving weights wait on the host meanwhile. After any other error than
   * a `Refusal` or `OutOfMemory`, the model must not run again.
   */
  probe(tokens: number[], { weights, adapter }: Guest): number[] {
    const { config, operators } = this.spec;
    const blocks = Array.from({ length: Math.ceil(tokens.length / operators.blockSize) }, (_, block) => block);
    const stride = Math.min(maxScoredRows(config.vocabSize), operators.prefillTokens);
    return this.runAside(weights, blocks.length, (runner) => {
      const [frozen, slotFrom] = [adapter?.frozen, invokedAt(tokens, adapter?.invocation)];
      if (frozen && !this.runner) this.decoder?.setFrozen(this.merged.place());
      const score = (slot?: number) => scoreProbe(runner, { blocks, tokens, slot, slotFrom, frozen }, stride);
      return adapter ? this.adapters.withGuest(adapter.lowRank, score) : score();
    });
  }

  /**
   * Takes the device's memory, unless it has it. `size` gives the size of the cache, and is called once all else that
   * a step can need has been taken. After an error the model is asleep, and can be woken again.
   */
  wake(size: () => CacheSize): void {
    if (this.runner) return;
    try {
      const { decoder, sampler } = this.open();
      if (this.device.budgetsLast) runLargestSteps(decoder, sampler, this.spec, this.sizes);
      this.placeFrozen();
      decoder.setCache(size());
      this.weights.fill();
      this.runner = new Runner(decoder, sampler);
    } catch (error) {
      this.sleep();
      throw error;
    }
  }

  /** Gives the device's memory back. The cache is lost, and the weights wait in the host's memory. */
  sleep(): void {
    this.weights.evict();
    this.frozen.evict();
    this.merged.evict();
    this.release();
  }

  run(copies: BlockCopy[], tasks: Task[]): Outcome[] {
    if (!this.runner) throw new Error('The model is asleep.');
    return this.runner.run(copies, tasks);
  }

  /** As the runner's. */
  draw(...picks: Parameters<Runner['draw']>): ReturnType<Runner['draw']> {
    return this.runner?.draw(...picks);
  }

  /** Plans an int8 copy of the weights, if the device can run one, and returns its size. It takes no memory yet. */
  planCoarse(): number | undefined {
    const quantizer = this.device.quantizer?.(this.spec.operators);
    this.coarse = quantizer && new CoarseWeights(quantizer, this.layout, this.weights.place());
    return this.coarse?.bytes;
  }

  /** Returns whether that copy is one of the serving weights, after working on it for about this long if it is not. */
  prepareCoarse(ms: number): boolean {
    const { coarse, decoder } = this;
    if (!coarse || !decoder) return false;
    const tensors = coarse.current ? undefined : coarse.catchUp(this.weights.place(), ms);
    if (tensors) decoder.setCoarseWeights(tensors);
    return coarse.current;
  }

  /** Runs on the copy, which must be prepared. */
  runCoarse(tasks: Task[]): Outcome[] {
    return (this.runner as Runner).run([], tasks, true);
  }

  /** The experts that these positions of a sequence went to. */
  routes(blocks: readonly number[], from: number, to: number): Routes {
    return (this.decoder as Decoder).routes.read(blocks, from, to);
  }

  close(): void {
    this.frozen.remove(() => true);
    this.merged.remove(() => true);
    this.release();
    this.weights.replace(undefined);
  }

  private placeFrozen(): void {
    this.decoder?.setFrozen(new Map([...this.frozen.place(), ...this.merged.place()]));
  }

  /** Takes all of the device's memory but the cache's. The weights have their place, and are yet to fill it. */
  private open(): { decoder: Decoder; sampler: Sampler } {
    const { runtime, device, spec, sizes } = this;
    this.decoder ??= new Decoder(runtime, device, this.program, sizes);
    const custom = device.samplerOperators?.(spec.operators);
    this.sampler ??= new Sampler(runtime, this.samplerDevice, spec.config.vocabSize, sizes.sequences, custom);
    if (!this.runner) this.decoder.setAdapters(this.adapters.place());
    this.decoder.setWeights(this.weights.place());
    return { decoder: this.decoder, sampler: this.sampler };
  }

  /** Gives `use` a runner over these weights, or else the serving ones, and over so many blocks of its own. */
  private runAside<Result>(guest: WeightSet | undefined, blocks: number, use: (runner: Runner) => Result): Result {
    try {
      const { decoder, sampler } = this.open();
      decoder.setWeights(this.weights.lend(guest));
      return decoder.withScratchCache(blocks, () => use(new Runner(decoder, sampler)));
    } finally {
      if (this.runner) this.takeBack();
      else this.sleep();
    }
  }

  private takeBack(): void {
    try {
      this.decoder?.setWeights(this.weights.place());
      this.weights.fill();
    } catch (cause) {
      throw new Error('The serving weights could not be put back on the device.', { cause });
    }
  }

  /** Only closing a session frees its arena. Its captured graphs go with it, as their addresses are about to. */
  private release(): void {
    this.decoder?.close();
    this.sampler?.close();
    this.decoder = this.sampler = this.runner = undefined;
    this.coarse?.free();
    this.adapters.evict();
    this.samplerDevice.release();
    this.device.release();
  }
}
