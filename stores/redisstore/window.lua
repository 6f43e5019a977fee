-- Counts the costs that fit in a window, in order. This is the admission rule of
-- window.Counts, on the same stored form. It returns the time and the value that it found,
-- or ! for someone else's data. Counts works out each caller's decision from those.
--
-- KEYS: the window
-- ARGV: its buckets, their width in microseconds, its limit, costs...
-- A window of one bucket is weighted. Text becomes a number by + 0, which is a little
-- quicker than tonumber.

-- slide returns the sum and the text of the earlier counts, some steps later.
local function slide(n, steps, current, past)
  local counts = {}
  for i = 1, steps - 1 do counts[i] = '0' end
  for count in string.gmatch(string.format('%d', current) .. past, '%d+') do
    if #counts < n then counts[#counts + 1] = count end
  end
  while counts[#counts] == '0' do counts[#counts] = nil end
  local sum, text = 0, ''
  for _, count in ipairs(counts) do
    sum, text = sum + count, text .. ' ' .. count
  end
  return sum, text
end

-- weigh returns count * overlap / width, rounded down. It takes one bit of count at a time
-- where the product is too large for Lua's numbers.
local function weigh(count, overlap, width)
  if count * overlap < 2 ^ 53 then return math.floor(count * overlap / width) end
  local weighed, rest = 0, 0
  for bit = 52, 0, -1 do
    rest = 2 * rest + math.floor(count / 2 ^ bit) % 2 * overlap
    weighed, rest = 2 * weighed + math.floor(rest / width), rest % width
  end
  return weighed
end

local time, found = run('TIME'), run('GET', KEYS[1])
local now, clock = time[1] * 1000000 + time[2], time[1] .. ' ' .. time[2] .. ' '
local bucket, current, earlier, past = 0, 0, 0, ''
if found then
  bucket, current, earlier, past = string.match(found == true and '' or found, '^rqw1 (%d+) (%d+) (%d+)([ %d]*)$')
  if not bucket then return clock .. '!' end
  bucket, current, earlier = bucket + 0, current + 0, earlier + 0
end

local n, width = ARGV[1] + 0, ARGV[2] + 0
local steps = (now - now % width) / width - bucket
if steps > n then
  bucket, current, earlier, past = bucket + steps, 0, 0, ''
elseif steps > 0 then
  earlier, past = slide(n, steps, current, past)
  bucket, current = bucket + steps, 0
end

local weighed, into = earlier, now - bucket * width
if n == 1 and into > 0 then weighed = weigh(earlier, width - into, width) end

local room, taken = ARGV[3] - current - weighed, 0
for i = 4, #ARGV do
  local cost = ARGV[i] + 0
  if taken + cost <= room then taken = taken + cost end
end

if taken > 0 then
  local value = string.format('rqw1 %d %d %d%s', bucket, current + taken, earlier, past)
  if found and steps <= 0 then
    run('SET', KEYS[1], value, 'KEEPTTL')
  else
    run('SET', KEYS[1], value, 'PX', string.format('%d', ((n + 1) * width - into) / 1000 + 2))
  end
end
return clock .. (found or '')
