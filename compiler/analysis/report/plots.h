/* The report's charts. Each writes one figure, which says so when the study lacks what it would show. */
#ifndef COMPILER_ANALYSIS_REPORT_PLOTS_H
#define COMPILER_ANALYSIS_REPORT_PLOTS_H

#include "compiler/analysis/report/study.h"

void plot_sides(const struct sides *sides, struct arena *arena, struct text *out);
void plot_break_even(const struct study *study, struct arena *arena, struct text *out);
void plot_speed_up(const struct study *study, struct arena *arena, struct text *out);
void plot_throughput(const struct study *study, struct arena *arena, struct text *out);
void plot_error(const struct study *study, struct arena *arena, struct text *out);
void plot_roofline(const struct profile *profile, struct arena *arena, struct text *out);

#endif
