// `tokenwire doctor`. Code from worker/ is imported only inside runDoctor, so that a gateway process never loads it.
import type { Option } from 'commander';
import type { DoctorOptions } from '../worker/service/doctor.js';
import { workerFlags } from './worker-flags.js';

export const doctorFlags: Option[] = workerFlags.filter((option) =>
  ['device', 'enforce-eager', 'ort-library', 'operators', 'operator-cache'].includes(option.name()),
);

/** Prints the report, and sets the exit code to 1 if the device fails its check. */
export async function runDoctor(options: DoctorOptions): Promise<void> {
  const { doctor } = await import('../worker/service/doctor.js');
  if (!doctor(options, console.log)) process.exitCode = 1;
}
