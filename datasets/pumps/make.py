"""Write the simulated pump logs.

python datasets/pumps/make.py
"""

from pathlib import Path

import numpy as np

ROWS_PER_PUMP, ROWS_PER_SECOND = 400, 100
#: Healthy pumps are the most common, so that class weights have something to do.
CONDITIONS = ("healthy", "imbalance", "healthy", "bearing", "healthy", "cavitation")
#: Each file with the numbers of its pumps.
FILES = {"logs/north.csv": range(18), "logs/south.csv": range(18, 36), "test.csv": range(36, 48)}


def simulate(pump: int) -> np.ndarray:
    """Two axes of vibration (mm/s) and the pressure (kPa). A fault shows in their course, not in their mean."""
    random, condition = np.random.default_rng(pump), CONDITIONS[pump % len(CONDITIONS)]
    angle = 2 * np.pi * (random.uniform(8, 12) * np.arange(ROWS_PER_PUMP) / ROWS_PER_SECOND + random.random())
    amplitude = random.uniform(1.8, 2.4) if condition == "imbalance" else random.uniform(0.8, 1.3)
    vibration = amplitude * np.stack([np.sin(angle), np.cos(angle)], axis=1)
    vibration += random.normal(0, 0.3, vibration.shape)
    if condition == "bearing":
        knocks = random.random(ROWS_PER_PUMP) < 0.12
        vibration += knocks[:, None] * random.normal(0, 2, vibration.shape)
    ripple = 14 if condition == "cavitation" else 4
    pressure = random.uniform(295, 305) + random.normal(0, ripple, ROWS_PER_PUMP)
    return np.column_stack([vibration, pressure])


def main() -> None:
    for name, pumps in FILES.items():
        readings = {pump: simulate(pump) for pump in pumps}
        lines = ["seconds,pump,vibration_x,vibration_y,pressure,condition"]
        for row in range(ROWS_PER_PUMP):
            for pump in pumps:
                x, y, pressure = readings[pump][row]
                condition = CONDITIONS[pump % len(CONDITIONS)]
                lines.append(
                    f"{row / ROWS_PER_SECOND:.2f},P{pump:02},{x:.2f},{y:.2f},{pressure:.1f},{condition}"
                )
        path = Path(__file__).parent / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
