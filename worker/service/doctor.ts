// Says which libraries and devices there are and how to get what is missing, then checks one device.
import { availableParallelism } from 'node:os';
import type { OperatorOptions } from '../devices/device.js';
import { openDevice } from '../devices/devices.js';
import { surveyDevices } from '../devices/survey.js';
import { Runtime } from '../ground/onnx/runtime.js';
import type { CheckResult } from '../model/self-check/comparison.js';
import { type CheckOptions, selfCheck } from '../model/self-check/self-check.js';
import { usualModels } from '../model/self-check/usual-models.js';

export interface DoctorOptions extends Omit<OperatorOptions, 'quantize'> {
  device: string;
  ortLibrary?: string;
  enforceEager?: boolean;
}

/** Prints its findings line by line, and returns whether the device passed. */
export function doctor(options: DoctorOptions, print: (line: string) => void): boolean {
  const item = (name: string, finding: string) => print(`  ${name.padEnd(36)}${finding}`);
  const runtime = new Runtime({ ortLibrary: options.ortLibrary, threads: Math.min(availableParallelism(), 4) });
  try {
    surveyDevices(runtime, options.device, { print, item });
    const { device } = openDevice(runtime, options.device);
    const choices = (['bfloat16', 'float16'] as const).map((stored) => device.operators(stored, options));
    let healthy = true;
    for (const { operators, warning } of new Map(choices.map((each) => [each.operators.precision, each])).values()) {
      if (warning) print(`\n${warning}`);
      for (const [index, [kind, model]] of Object.entries(usualModels).entries()) {
        const subject = `${device.name} in ${operators.precision} with the ${operators.name} operators`;
        print(`\nA generated ${kind} on ${subject}: its logprobs' gaps from the reference's`);
        // The CPU's operators treat all sizes alike, and their reference is slow.
        const like = device.isReference
          ? { ...model, heads: 2 * model.kvHeads, headSize: model.rotarySize ?? 32 }
          : model;
        const check = (how: CheckOptions) => selfCheck(runtime, device, operators, like, { ...options, ...how });
        const { results, tokensPerSecond } = check({
          short: device.isReference && index > 0,
          withoutSampler: index > 0,
        });
        const adapted = check({ short: true, adapters: true, withoutSampler: true });
        results.push(...adapted.results.filter(({ name }) => name === 'adapters'));
        for (const result of results) item(result.name, describe(result));
        healthy &&= results.every(({ passed }) => passed);
        const { prefill, decode } = tokensPerSecond;
        item('tokens/s of this tiny model', `${Math.round(prefill)} in prefill, ${Math.round(decode)} in decode`);
      }
    }
    return healthy;
  } finally {
    runtime.close();
  }
}

function describe({ positions, mean, largest, limits, passed }: CheckResult): string {
  const gaps = `mean ${mean.toExponential(1)} of ${limits.mean}, largest ${largest.toExponential(1)} of ${limits.largest}`;
  return `${passed ? 'ok' : 'FAILED'} (${positions} positions; ${gaps})`;
}
