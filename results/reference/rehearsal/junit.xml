<?xml version='1.0' encoding='utf-8'?>
<testsuites name="REHEARSAL Virtual node" tests="38" failures="0" errors="0" skipped="0">
  <testsuite name="REHEARSAL G1" tests="22" failures="0" errors="0" skipped="0">
    <properties>
      <property name="fingerprint" value="8006f7325a04062a3342b4c620e59950942ec83a323c84d4ca5fccd9f34491b1" />
      <property name="notice" value="REHEARSAL: this tries out a policy. It is no verdict on any hardware." />
      <property name="notice" value="Virtual GPU: a real vLLM with the forward pass replaced by a timed wait. These are not hardware figures." />
    </properties>
    <testcase classname="REHEARSAL G1" name="Number of GPUs">
      <system-out>Required: 8. Measured: 8.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="Model and memory">
      <system-out>Required: A100-SXM4-40GB, 38.3 GiB or more. Measured: A100-SXM4-40GB, 39.5 GiB.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="Memory errors (ECC)">
      <system-out>Required: at most 0 uncorrected, 20,000,000 corrected. Measured: 0 uncorrected, 0 corrected.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="SRAM errors (ECC)">
      <system-out>Required: at most 10,000 corrected. Measured: 0 corrected.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="SRAM error threshold">
      <system-out>Required: not exceeded. Measured: not exceeded.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="Memory repairs (remapped rows)">
      <system-out>Required: at most 8, none pending or failed. Measured: 0 remapped.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="InfoROM">
      <system-out>Required: valid. Measured: valid.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="Recovery that the driver asks for">
      <system-out>Required: none. Measured: none.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="Xid errors during the probe">
      <system-out>Required: none. Measured: none.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="Xid errors in the kernel's log">
      <system-out>Required: no serious one. Measured: no serious one.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="Link to the host under load (PCIe)">
      <system-out>Required: Gen 4 ×16. Measured: Gen 4 ×16.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="PCIe errors during the probe">
      <system-out>Required: at most 80 replays. Measured: 0 replays.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="Links between GPUs (NVLink)">
      <system-out>Required: 12 up on each. Measured: 12 up.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="NVLink errors during the probe">
      <system-out>Required: at most 100 CRC errors, 0 recoveries. Measured: 0 CRC errors, 0 recoveries.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="NVSwitch fabric">
      <system-out>Required: ready. Measured: ready.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="Power limit">
      <system-out>Required: at least 400 W. Measured: 400 W.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="Partitioning (MIG)">
      <system-out>Required: off. Measured: off.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="Time slowed by heat or power faults">
      <system-out>Required: at most 5.0%. Measured: 0.0%.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="SM clock under load">
      <system-out>Required: at least 1,241 MHz. Measured: 1,410 MHz.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="Other processes on the GPU">
      <system-out>Required: none. Measured: none.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="Memory speed of the CPU (rehearsal)">
      <system-out>Required: at least 0.200 GB/s. Measured: 11.4 (9.44 to 13.7) GB/s.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G1" name="Arithmetic speed of the CPU (rehearsal)">
      <system-out>Required: at least 0.0200 GFLOPS. Measured: 154 (153 to 156) GFLOPS.</system-out>
    </testcase>
  </testsuite>
  <testsuite name="REHEARSAL G2" tests="4" failures="0" errors="0" skipped="0">
    <properties>
      <property name="fingerprint" value="8006f7325a04062a3342b4c620e59950942ec83a323c84d4ca5fccd9f34491b1" />
      <property name="notice" value="REHEARSAL: this tries out a policy. It is no verdict on any hardware." />
      <property name="notice" value="Virtual GPU: a real vLLM with the forward pass replaced by a timed wait. These are not hardware figures." />
    </properties>
    <testcase classname="REHEARSAL G2" name="Most requests served">
      <system-out>Required: at least 26.00/s. Measured: 28.76/s (28.34/s to 29.17/s).</system-out>
    </testcase>
    <testcase classname="REHEARSAL G2" name="Most requests served, against 95% of the reference">
      <system-out>Required: at least 27.13/s. Measured: 28.76/s (28.34/s to 29.17/s).</system-out>
    </testcase>
    <testcase classname="REHEARSAL G2" name="Requests within the SLO">
      <system-out>Required: at least 20.00/s. Measured: 24.02/s (to 29.17).</system-out>
    </testcase>
    <testcase classname="REHEARSAL G2" name="Requests within the SLO, against 85% of the reference">
      <system-out>Required: at least 23.06/s. Measured: 24.02/s (to 29.17).</system-out>
    </testcase>
  </testsuite>
  <testsuite name="REHEARSAL G3" tests="4" failures="0" errors="0" skipped="0">
    <properties>
      <property name="fingerprint" value="8006f7325a04062a3342b4c620e59950942ec83a323c84d4ca5fccd9f34491b1" />
      <property name="notice" value="REHEARSAL: this tries out a policy. It is no verdict on any hardware." />
      <property name="notice" value="Virtual GPU: a real vLLM with the forward pass replaced by a timed wait. These are not hardware figures." />
    </properties>
    <testcase classname="REHEARSAL G3" name="TTFT p50, concurrency 8">
      <system-out>Required: down at least 15%. Measured: −29.5% (−31.3% to −27.6%).</system-out>
    </testcase>
    <testcase classname="REHEARSAL G3" name="TTFT p50, concurrency 48">
      <system-out>Required: down at least 15%. Measured: −29.3% (−31.2% to −27.3%).</system-out>
    </testcase>
    <testcase classname="REHEARSAL G3" name="Throughput, concurrency 8">
      <system-out>Required: up 29–40%. Measured: +42.8% (+42.3% to +43.2%). It beats the promised band, up 29–40%.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G3" name="Throughput, concurrency 48">
      <system-out>Required: up 29–40%. Measured: +42.8% (+42.4% to +43.3%). It beats the promised band, up 29–40%.</system-out>
    </testcase>
  </testsuite>
  <testsuite name="REHEARSAL G4" tests="8" failures="0" errors="0" skipped="0">
    <properties>
      <property name="fingerprint" value="8006f7325a04062a3342b4c620e59950942ec83a323c84d4ca5fccd9f34491b1" />
      <property name="notice" value="REHEARSAL: this tries out a policy. It is no verdict on any hardware." />
      <property name="notice" value="Virtual GPU: a real vLLM with the forward pass replaced by a timed wait. These are not hardware figures." />
    </properties>
    <testcase classname="REHEARSAL G4" name="Time under load">
      <system-out>Required: at least 2 min 30 s. Measured: 2 min 36 s.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G4" name="Drift in throughput">
      <system-out>Required: at least −3.0%. Measured: −0.2% (−0.4% to +0.1%).</system-out>
    </testcase>
    <testcase classname="REHEARSAL G4" name="Slowest stretch">
      <system-out>Required: at least −10.0%. Measured: −0.1%.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G4" name="Drift in TTFT p99">
      <system-out>Required: at most +50.0%. Measured: −8.1% (−18.8% to +3.9%).</system-out>
    </testcase>
    <testcase classname="REHEARSAL G4" name="Drift in TPOT p99">
      <system-out>Required: at most +50.0%. Measured: −3.8% (−7.5% to +0.1%).</system-out>
    </testcase>
    <testcase classname="REHEARSAL G4" name="KV cache leaked">
      <system-out>Required: at most 0.10%. Measured: 0.00%.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G4" name="Server restarts and hangs">
      <system-out>Required: at most 0. Measured: 0.</system-out>
    </testcase>
    <testcase classname="REHEARSAL G4" name="Failed requests">
      <system-out>Required: at most 0.10%. Measured: 0 of 2,545.</system-out>
    </testcase>
  </testsuite>
</testsuites>