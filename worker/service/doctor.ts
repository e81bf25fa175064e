// Says which libraries and devices there are and how to get what is missing, then checks one device.
import { availableParallelism } from 'node:os';
import type { OperatorOptions } from '../devices/device.js';
import { openDevice } from '../devices/devices.js';
import { surveyDevices } from '../devices/survey.js';
import { Runtime } from '../ground/onnx/runtime.js';
import { usualLikeness } from '../model/self-check/generated-model.js';
import { selfCheck } from '../model/self-check/self-check.js';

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
      const subject = `${device.name} in ${operators.precision} with the ${operators.name} operators`;
      print(`\nA generated model on ${subject}: its logprobs' gaps from the reference's`);
      // The CPU's operators treat every head size alike, and their reference is slow.
      const like = device.isReference ? { ...usualLikeness, heads: 16, headSize: 32 } : usualLikeness;
      const { results, tokensPerSecond } = selfCheck(runtime, device, operators, like, options);
      const adapted = selfCheck(runtime, device, operators, like, { ...options, short: true, adapters: true });
      results.push(...adapted.results.filter(({ name }) => name === 'adapters'));
      for (const { name, positions, mean, largest, limits, passed } of results) {
        const gaps = `mean ${mean.toExponential(1)} of ${limits.mean}, largest ${largest.toExponential(1)} of ${limits.largest}`;
        item(name, `${passed ? 'ok' : 'FAILED'} (${positions} positions; ${gaps})`);
        healthy &&= passed;
      }
      const [prefill, decode] = [tokensPerSecond.prefill, tokensPerSecond.decode].map(Math.round);
      item('tokens/s of this tiny model', `${prefill} in prefill, ${decode} in decode`);
    }
    return healthy;
  } finally {
    runtime.close();
  }
}
