// The model on its device: weights, decoder and sampler, from start-up through updates and sleep.

import { Cpu } from '../onnx/cpu.js';
import type { BlockCopy, Device } from '../onnx/device.js';
import type { Runtime } from '../onnx/runtime.js';
import { AdapterSlots } from './adapter-slots.js';
import { Decoder, type ModelSpec } from './decoder.js';
import type { ModelSizes } from './largest-steps.js';
import { runLargestSteps } from './largest-steps.js';
import { modelGraph } from './model-graph.js';
import type { PackedWeights, WeightLayout } from './packing.js';
import { PlacedWeights } from './placed-weights.js';
import { type Outcome, Runner, type Task } from './runner.js';
import { Sampler } from './sampler.js';
import { trialRun } from './trial-run.js';

/** It starts asleep, and needs weights before it wakes. All the device's memory is its own. */
export class Model {
  readonly layout: WeightLayout;
  readonly adapters: AdapterSlots;
  readonly #weights: PlacedWeights;
  readonly #samplerDevice: Device;
  #decoder?: Decoder;
  #sampler?: Sampler;
  #runner?: Runner;

  constructor(
    private readonly runtime: Runtime,
    private readonly device: Device,
    private readonly spec: ModelSpec,
    private readonly sizes: ModelSizes,
  ) {
    const graph = modelGraph(spec.config, spec.operators, spec.adapters);
    this.layout = { parameters: graph.parameters, adapted: graph.adapted, library: spec.operators.library };
    this.adapters = new AdapterSlots(device, graph);
    this.#weights = new PlacedWeights(device);
    this.#samplerDevice = device.samplesOnHost ? new Cpu() : device;
  }

  /** Takes over these weights. The cache stays as it is. After an error the model must not run again. */
  setWeights(packed: PackedWeights): void {
    this.#weights.replace(packed);
    if (!this.#decoder) return;
    this.#decoder.setWeights(this.#weights.place());
    this.#weights.fill();
  }

  /** Throws a `Refusal` if these weights fail a trial run. A GPU has no room for a second set, and so makes none. */
  tryWeights({ tensors }: PackedWeights): void {
    if (this.device.upload) return;
    const asleep = !this.#runner;
    this.wake(() => 1);
    const decoder = this.#decoder as Decoder;
    try {
      decoder.setWeights(tensors);
      trialRun(this, decoder.spareBlock, this.spec.config.vocabSize);
    } finally {
      decoder.setWeights(this.#weights.place());
      if (asleep) this.sleep();
    }
  }

  /**
   * Takes the device's memory, unless it has it. `blocks` gives the size of the cache, and is called once all else that
   * a step can need has been taken. After an error the model is asleep, and can be woken again.
   */
  wake(blocks: () => number): void {
    if (this.#runner) return;
    const { runtime, device, spec, sizes } = this;
    try {
      this.#decoder = new Decoder(runtime, device, spec, sizes);
      this.#sampler = new Sampler(runtime, this.#samplerDevice, spec.config.vocabSize, sizes.sequences);
      this.#decoder.setAdapters(this.adapters.place());
      this.#decoder.setWeights(this.#weights.place());
      if (typeof device.gpu === 'number') runLargestSteps(this.#decoder, this.#sampler, spec, sizes);
      this.#decoder.setCache(blocks());
      this.#weights.fill();
      this.#runner = new Runner(this.#decoder, this.#sampler);
    } catch (error) {
      this.sleep();
      throw error;
    }
  }

  /** Gives the device's memory back. The cache is lost, and the weights wait in the host's memory. */
  sleep(): void {
    this.#weights.evict();
    this.#release();
  }

  run(copies: BlockCopy[], tasks: Task[]): Outcome[] {
    if (!this.#runner) throw new Error('The model is asleep.');
    return this.#runner.run(copies, tasks);
  }

  close(): void {
    this.#release();
    this.#weights.replace(undefined);
  }

  /** Only closing a session frees its arena. Its captured graphs go with it, as their addresses are about to. */
  #release(): void {
    this.#decoder?.close();
    this.#sampler?.close();
    this.#decoder = this.#sampler = this.#runner = undefined;
    this.adapters.evict();
    this.#samplerDevice.release();
    this.device.release();
  }
}
